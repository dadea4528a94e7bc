"""From a Load command to a warmed-up engine whose devices have roofs."""

from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.engines.choice import Choice, choose_engine
from gputop_llm.engines.engine import Engine
from gputop_llm.engines.fit_check import check_room
from gputop_llm.engines.roofs import with_roofs
from gputop_llm.models.folder import ModelFolder
from gputop_llm.models.hub import with_exl2_branch
from gputop_llm.models.locate import locate
from gputop_llm.models.spec import parse_spec
from gputop_llm.models.storage import Report
from gputop_llm.sensors.nvml import Nvml


def load_model(load: Load, report: Report, notify: Callable[[str], None]) -> Engine:
    with Nvml() as nvml:
        gpus, driver = nvml.read(), nvml.driver_version()
    spec = with_exl2_branch(parse_spec(load.model))

    @cache
    def choose(model_format: str, quant: str | None) -> Choice:
        report("Choosing an engine")
        return choose_engine(model_format, quant, load, bool(gpus))

    def vet(folder: ModelFolder | None) -> None:
        if folder is None:
            choose("GGUF", None)
        elif choose(folder.declared_format or "F16", spec.quant).engine == "llamacpp":
            from gputop_llm.engines.llamacpp.files import check_convertible

            check_convertible(folder, spec.quant)

    if load.check_room:
        report("Checking that it fits")
        check_room(load, spec.quant, gpus, choose)
    model = locate(spec, report, vet)
    choice = choose(model.folder.format if model.folder else "GGUF", model.quant)
    engine: Engine
    if choice.engine == "exllamav2":
        from gputop_llm.engines.exllamav2.environment import import_library

        import_library(report, notify)
        from gputop_llm.engines.exllamav2.adapter import ExLlamaEngine

        engine = ExLlamaEngine(model, load, report, notify)
    else:
        from gputop_llm.engines.llamacpp.adapter import LlamaEngine

        engine = LlamaEngine(model, load, report, notify)
    if engine.template:
        engine.template.prepare()
    engine.info = replace(
        engine.info,
        placements=with_roofs(engine, load, gpus, report),
        engine_reason=choice.reason,
        driver=driver,
    )
    return engine
