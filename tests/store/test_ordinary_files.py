"""Settings, odd paths, split models, limits, fuzzing and completion."""

import os
import shutil
import subprocess
import sys

import msgspec
import pytest

from gputop_llm.cli import dashboard, fit
from gputop_llm.cli.main import COMMANDS
from gputop_llm.cli.parser import apply_settings
from gputop_llm.core.commands import Generate
from gputop_llm.core.errors import BadInput
from gputop_llm.models.outline import local_outline
from gputop_llm.models.templates.chat import ChatTemplate
from gputop_llm.sensors.catalogue import cards
from gputop_llm.store.device_files import with_devices
from gputop_llm.store.measurements import stored_measurements
from tests import tiny_ggufs
from tests.fuzzing import TARGETS
from tests.store.test_recording import V1, assert_holds
from tests.support import cli, cli_json, run, variant


@pytest.fixture
def settings(monkeypatch, tmp_path):
    def parsed(text, *flags, encoding="utf-8"):
        (tmp_path / "gputop-llm").mkdir(exist_ok=True)
        (tmp_path / "gputop-llm/settings.toml").write_text(text, encoding, newline="\r\n")
        apply_settings(parser := dashboard.arguments())
        return parser.parse_args(flags)

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return parsed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_a_variable_which_beats_the_file(settings, monkeypatch, encoding):
    monkeypatch.setenv("GPUTOP_LLM_THREADS", "3")
    monkeypatch.setenv("GPUTOP_LLM_CONTEXT", "64")
    text = "version = '1'\ninterval = 2\nthreads = 9\nlow-bandwidth = true\nascii = false\nyears = 5\n"
    args = settings(text, "--context", "128", encoding=encoding)
    assert (args.interval, args.threads, args.context, args.low_bandwidth, args.ascii) == (
        2,
        3,
        128,
        True,
        False,
    )


def test_settings_devices_and_measurements_of_version_1_open_whole(settings, monkeypatch, tmp_path):
    stated = msgspec.toml.decode(text := (V1 / "settings.toml").read_text())
    read = vars(settings(text))
    apply_settings(parser := fit.arguments())
    read |= vars(parser.parse_args(["llama-3-8b"])) | {"context": read["context"]}
    assert stated.pop("version") == 1 and {name: read[name] for name in stated} == stated

    known, added = (
        card
        for card in with_devices(list(cards()), str(V1 / "devices.csv"))
        if card.name in ("RTX 3090", "My card")
    )
    assert (known.price_usd, known.bandwidth, added.bandwidth, added.hourly_usd) == (700, 936e9, 1200e9, 0.6)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    shutil.copy(V1 / "measurements.json", tmp_path / "gputop-llm")
    stored = msgspec.json.decode((V1 / "measurements.json").read_bytes())["measurements"]
    assert_holds(msgspec.to_builtins(stored_measurements()), stored)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("intervall = 2", "unknown setting, 'intervall'"),
        ("interval = 0", "interval in .*from 0.2 to 60"),
        ("light = 'maybe'", "true, false"),
        ("interval: 2", "not a valid settings file"),
        ("a = " + "[" * 9000, "not a valid settings file"),
        ("version = 2\nnew = 1", "version 2"),
    ],
    ids=range(6),
)
def test_a_bad_setting_is_named(settings, text, words):
    with pytest.raises(BadInput, match=words):
        settings(text)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "over 5 s"),
        ("{{ 'a' * 10 ** 10 }}", "over 1 GiB"),
        ("{{ 'a' * 10 ** 7 }}", "added over 1 MiB"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
    ],
    ids=range(5),
)
def test_a_chat_template_has_limits(source, words):
    with pytest.raises(BadInput, match=f"{words}.*--raw"):
        ChatTemplate(source, "", "").render(Generate("Hi"))


@pytest.mark.slow
def test_a_sharded_folder_and_a_split_gguf_under_an_odd_path(toy, tmp_path, monkeypatch):
    import gguf
    from safetensors.torch import load_file, save_file

    from benchmarks.contenders import model_file

    monkeypatch.setenv("HOME", str(tmp_path))
    (source,) = toy().glob("*.safetensors")
    tensors = load_file(source)
    shards = {name: f"part-{position % 2}.safetensors" for position, name in enumerate(tensors)}
    folder = variant(
        toy(),
        tmp_path / "my [models]",
        [source.name],
        {"model.safetensors.index.json": {"weight_map": shards}},
    )
    for shard in set(shards.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
    reader = gguf.GGUFReader(model_file(str(toy()), "F16"))
    writer = gguf.GGUFWriter(tmp_path / "a [b] c.gguf", "llama", split_max_tensors=12)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(
                name, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None
            )
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    tiny_ggufs.save(writer)
    texts = {
        run(model, "--greedy")["text"] for model in (toy(), "~/my [models]", "~/a [b] c-00002-of-00002.gguf")
    }
    assert len(texts) == 1


def test_an_oversized_setting_or_a_pipe_in_a_model_folder_is_refused_at_once(toy, tmp_path):
    huge = variant(toy(), tmp_path / "huge")
    os.truncate(huge / "config.json", 2**33)
    with pytest.raises(BadInput, match="larger than 64 MiB"):
        local_outline(huge)
    os.mkfifo(tmp_path / "pipe.gguf")
    assert "not a GGUF file" in cli_json("fit", tmp_path / "pipe.gguf", status=2)["error"]


@pytest.mark.slow
def test_code_in_a_model_folder_is_never_run(toy, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    files = dict.fromkeys(("modeling.py", "jinja2.py", "json.py"), code)
    folder = variant(toy(), tmp_path / "m", files=files, auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert run(folder)["generated_tokens"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("target", TARGETS)
def test_fuzzing(target):
    done = subprocess.run(
        [sys.executable, "-m", "tests.fuzzing", target, "250"], capture_output=True, text=True
    )
    assert done.returncode == 0, f"seed {done.stdout.split()[-1:]}: {done.stderr[-2000:]}"


def test_bash_completes_commands_and_their_flags(tmp_path):
    (tmp_path / "c").write_text(cli("completion", "bash").stdout)

    def completed(*words):
        call = (
            f"COMP_WORDS=(gputop-llm {' '.join(words)}); COMP_CWORD={len(words)}; $(complete -p gputop-llm "
            "| grep -o '_[^ ]*')"
        )
        code = f'source {tmp_path}/c; {call}; echo "${{COMPREPLY[@]}}"'
        return subprocess.run(["bash", "-c", code], capture_output=True, text=True).stdout.split()

    assert (completed("be"), completed("bench", "--max-t"), completed("--low")) == (
        ["bench"],
        ["--max-ttft"],
        ["--low-bandwidth"],
    )


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_help_has_examples(command):
    assert "example" in cli(*filter(None, [command]), "--help").stdout
