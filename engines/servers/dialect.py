"""What sets one kind of server apart. The defaults here are those of any OpenAI-compatible server."""

from typing import Any, ClassVar, NamedTuple

import psutil

from gputop_llm.core.address import Address
from gputop_llm.core.commands import Settings
from gputop_llm.core.errors import BadInput
from gputop_llm.core.speculation import Drafter
from gputop_llm.engines.servers.counters import Counters, read_metrics
from gputop_llm.engines.servers.flags import PARALLEL_FLAGS, Flag, Flags, count
from gputop_llm.engines.servers.reply import Reply
from gputop_llm.models.formats.gguf_header import GgufHeader
from gputop_llm.models.formats.tensors import positive
from gputop_llm.sensors.http import Http, Refused, part
from gputop_llm.sensors.server_processes import kind_of

Json = dict[str, Any]
_MOST_NAMES_SHOWN = 12


class Served(NamedTuple):
    """What a server says of itself and of its model."""

    kind: str
    model: str | None
    """What requests name; None leaves it to the server."""
    unchosen: str | None = None
    """Set if there are several models and none was named: watching can go on, generating cannot."""
    version: str | None = None
    context: int | None = None
    source: str | None = None
    """The path or hub id that the server loaded."""
    parameters: int | None = None
    bytes: int | None = None
    header: GgufHeader | None = None
    gpu_share: float | None = None
    """The part of a loaded model that is in VRAM, where the server says."""
    loaded: bool = True
    elsewhere: bool = False
    """The server only passes the requests on."""
    flags: tuple[tuple[str, str], ...] = ()
    """Those of the dialect's `known_flags` that its pages tell."""
    worker_port: int | None = None
    """Behind a router: the port of the model's own process, or 0 while there is none."""
    speculates: bool = False


class Ask(NamedTuple):
    """One request for tokens."""

    text: str
    """The conversation as plain text, for a raw request or a server with no chat endpoint."""
    messages: list[dict[str, str]]
    settings: Settings
    cache: str | None = None
    """Requests with the same name may share a prefix cache; None asks for none."""
    live_counts: bool = False


class Dialect:
    owner: ClassVar[str | None] = None
    """Its `owned_by` in /v1/models, in lower case."""
    known_api: ClassVar[bool] = True
    """It takes raw prompts and all of `extras`, so a refused request is not tried again in simpler forms."""
    forces_length: ClassVar[bool] = True
    bench_temperature: ClassVar[float] = 0.0
    prefix_cache: ClassVar[str] = "unknown"
    """How a request avoids it: by a `switch`, by a fresh `salt`, or not at all, as it is `always` on."""
    splits_tensors: ClassVar[bool] = False
    """Several GPUs work on each layer at once, unless its flags ask for a pipeline."""
    fp32_sums: ClassVar[bool] = False
    no_metrics_advice: ClassVar[str] = "It has no /metrics that is known here."
    known_flags: ClassVar[tuple[Flag, ...]] = (*PARALLEL_FLAGS, Flag("--threads -t"))
    """What is read of a local server's command line and environment."""

    def __init__(self, name: str, title: str) -> None:
        self.name, self.title = name, title

    @property
    def can_skip_cache(self) -> bool:
        return self.prefix_cache in ("switch", "salt")

    async def answers_at(self, http: Http, address: Address) -> bool:
        """Recognise a server that has no `owner`."""
        return False

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        """Describe the model, given the entries of /v1/models. This must not generate, load or wake."""
        return self.from_listing(address, asked, listed, [])

    def from_listing(
        self, address: Address, asked: str | None, listed: list[Json], loaded: list[str]
    ) -> Served:
        loaded = loaded or [entry["id"] for entry in listed if part(entry, "status", "value") == "loaded"]
        # An adapter is listed beside the model that it belongs to.
        bases = [entry["id"] for entry in listed if not entry.get("parent")]
        model, unchosen = choose_model([entry["id"] for entry in listed], asked, loaded or bases, address)
        entry = entry_of(listed, model)
        context, source = positive(entry.get("max_model_len")), short_text(entry.get("root"))
        return Served(self.name, model, unchosen, context=context, source=source)

    async def preload(self, http: Http, address: Address, served: Served, timeout_s: float) -> None:
        """Have a model that is not `loaded` loaded, so that the wait is not timed."""

    def extras(self, ask: Ask) -> Json:
        """The fields that it takes beyond OpenAI's."""
        return {"ignore_eos": True} if ask.settings.ignore_eos else {}

    def native_request(self, address: Address, served: Served, ask: Ask) -> tuple[str, Json] | None:
        """The URL and the body, if it has an API of its own that streams a JSON object a line."""
        return None

    def read_native_line(self, reply: Reply, line: bytes, t: float) -> None:
        raise NotImplementedError

    async def counters(self, http: Http, address: Address, served: Served) -> Counters:
        """One look at its traffic. Raises Problem if the server is gone, or is loading."""
        counters = await read_metrics(http, f"{address.root}/metrics", served.model)
        if counters.values:
            return counters
        return counters._replace(missing=self.lacks("its token rates, queue, cache use and latency"))

    def lacks(self, figures: str) -> str:
        return f"{self.title} does not expose {figures}. {self.no_metrics_advice}"

    def is_server(self, process: psutil.Process) -> bool:
        """Whether the process that listens is the server itself, and not a tunnel to one."""
        return kind_of(process) is not None

    def workers(self, server: psutil.Process, served: Served) -> list[psutil.Process]:
        """The processes that run the model, the main one first."""
        return [server, *server.children(recursive=True)]

    def on_cpu(self, worker: psutil.Process, flags: Flags, served: Served) -> bool:
        """Whether a model that the driver lists on no GPU is known to run on the CPU."""
        return served.gpu_share == 0

    def kv_element_bytes(self, flags: Flags) -> float | None:
        """The size of a cached element, if the flags give it."""
        return None

    def drafter(self, flags: Flags) -> Drafter | None:
        return None

    def offloads(self, flags: Flags, layers: int) -> bool:
        """Whether the flags keep some of the model, or its cache, off the GPUs."""
        return False

    def splits_layers(self, flags: Flags) -> bool:
        """Whether several GPUs work on each layer at once."""
        return self.splits_tensors and (count(flags, "--pipeline-parallel-size") or 1) == 1

    def prefill_chunk(self, flags: Flags) -> int | None:
        """The most prompt tokens in a pass, if the flags give it."""
        return None


async def optional(http: Http, url: str, body: object = None, patience_s: float = 0) -> Any:
    """A page of JSON, or None from a server that has no such page or keeps it to itself."""
    try:
        return await http.json(url, body, patience_s)
    except Refused:
        return None


def short_text(value: object) -> str | None:
    return value[:4096] if isinstance(value, str) and value else None


def entry_of(listed: list[Json], model: str | None) -> Json:
    return next((entry for entry in listed if entry["id"] == model), {})


def choose_model(
    names: list[str], asked: str | None, loaded: list[str], address: Address
) -> tuple[str | None, str | None]:
    """The model to use, and a request to name one if the choice is only a guess."""
    if not names or asked in names:
        return asked, None
    more = len(names) - _MOST_NAMES_SHOWN
    listing = ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
    advice = f"Give --model one of: {listing}."
    if asked is None:
        likely = loaded or names
        return likely[0], None if len(likely) == 1 else f"{address.title} has several models. {advice}"
    for name in names:
        if name.lower() in (asked.lower(), f"{asked.lower()}:latest"):
            return name, None
    raise BadInput(f"{address.title} has no model '{asked}'. {advice}")


def sampling_extras(ask: Ask, penalty: str = "repetition_penalty", no_top_k: int = 0) -> Json:
    """The sampler's settings that OpenAI's API lacks. Servers differ in a name, and in how to say "off"."""
    sampling = ask.settings.sampling
    return {"top_k": sampling.top_k or no_top_k, "min_p": sampling.min_p, penalty: sampling.repeat_penalty}
