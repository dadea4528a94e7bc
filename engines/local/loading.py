"""From a Load command to a warmed-up engine whose devices have roofs."""

from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.readings import Gpu
from gputop_llm.engines.choice import Choice, choose_engine
from gputop_llm.engines.engine import Engine
from gputop_llm.engines.llamacpp.unused_gpu import why_on_cpu
from gputop_llm.engines.local.fit_check import check_room
from gputop_llm.engines.local.roofs import with_roofs
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.hub import with_exl2_branch
from gputop_llm.models.locate import locate
from gputop_llm.models.spec import exl2_bits, exl2_width, parse_spec
from gputop_llm.models.storage import Report
from gputop_llm.sensors.nvidia.nvml import Nvml


def load_model(load: Load, report: Report, notify: Callable[[str], None]) -> Engine:
    with Nvml() as nvml:
        gpus, driver = nvml.read(), nvml.driver_version()
    spec = with_exl2_branch(parse_spec(load.model))
    bits = exl2_bits(spec.quant or "")

    @cache
    def choose(model_format: str, quant: str | None, folder: ModelFolder | None = None) -> Choice:
        report("Choosing an engine")
        return choose_engine(model_format, quant, load, bool(gpus), folder)

    def vet(folder: ModelFolder | None) -> None:
        if folder is None:
            choose("GGUF", None if bits is None else spec.quant)
        elif choose(folder.declared_format or "F16", spec.quant, folder).engine == "llamacpp":
            from gputop_llm.engines.llamacpp.files import check_convertible

            check_convertible(folder, spec.quant)
        elif bits is not None:
            from gputop_llm.models.conversion.exl2_writer import Exl2Conversion

            Exl2Conversion(folder, exl2_width(bits))

    if load.check_room:
        report("Checking that it fits")
        check_room(load, spec.quant, gpus, choose)
    model = locate(spec, report, vet)
    choice = choose(model.folder.format if model.folder else "GGUF", model.quant, model.folder)
    if model.folder and bits is not None:
        from gputop_llm.models.conversion.exl2_files import as_exl2

        model = as_exl2(model.name, model.folder, exl2_width(bits), report)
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
    on_cpu_unasked = gpus and not engine.info.gpus and load.gpu_layers != 0
    unused_gpu = _unused_gpu_note(gpus[0], choice) if on_cpu_unasked else None
    if unused_gpu:
        notify(unused_gpu)
    engine.info = replace(
        engine.info,
        placements=with_roofs(engine, load, gpus, report),
        engine_reason=choice.reason,
        driver=driver,
        rounding=model.folder.rounding if model.folder else None,
        unused_gpu=unused_gpu,
    )
    return engine


def _unused_gpu_note(gpu: Gpu, choice: Choice) -> str:
    note = why_on_cpu(gpu.name or "GPU")
    return f"{note} {choice.reason}. {choice.exllama_remedy}" if choice.exllama_remedy else note
