"""From a Load command to a warmed-up engine whose devices have roofs."""

from functools import cache

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.engines import ENGINES, EngineSpec
from gputop_llm.core.errors import BadInput
from gputop_llm.core.readings import Gpu, cuda_gpus
from gputop_llm.engines.choice import Choice, choose_engine
from gputop_llm.engines.drafting import pairing
from gputop_llm.engines.engine import BasicEngine
from gputop_llm.engines.local.fit_check import check_room
from gputop_llm.engines.local.roofs import with_evidence
from gputop_llm.engines.plugin import EnginePlugin, Notify, plugin_of
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.hub import with_exl2_branch
from gputop_llm.models.locate import Located, locate
from gputop_llm.models.spec import exl2_bits, exl2_width, parse_spec
from gputop_llm.models.storage import Report
from gputop_llm.sensors.machine_gpus import MachineGpus


def load_model(load: Load, report: Report, notify: Notify) -> BasicEngine:
    with MachineGpus() as machine:
        gpus, driver = machine.read(), machine.driver_version()
    if load.draft:
        report("Checking that it can speculate")
        pairing.check_headers(load)
    model, choice = _locate_and_choose(load, gpus, report)
    if load.draft:
        model = _with_draft(model, ENGINES[choice.engine], load, gpus, report)
    plugin = plugin_of(ENGINES[choice.engine])
    engine = plugin.create(model, load, report, notify)
    if engine.template:
        engine.template.prepare()
    unused_gpu = None if load.gpu_layers == 0 else _unused_gpu_note(engine, plugin, gpus, choice)
    if unused_gpu:
        notify(unused_gpu)
    engine.info = replace(
        engine.info,
        engine_title=plugin.spec.title,
        fp32_sums=engine.info.format in plugin.spec.fp32_sum_formats,
        engine_reason=choice.reason,
        driver=driver,
        rounding=model.folder.rounding if model.folder else None,
        unused_gpu=unused_gpu,
    )
    engine.info = with_evidence(engine, load, gpus, report)
    return engine


def _locate_and_choose(load: Load, gpus: tuple[Gpu, ...], report: Report) -> tuple[Located, Choice]:
    """The model's files and its engine. What cannot run is refused before its weights are downloaded."""
    spec = with_exl2_branch(parse_spec(load.model))
    bits = exl2_bits(spec.quant or "")

    @cache
    def choose(model_format: str, quant: str | None, folder: ModelFolder | None = None) -> Choice:
        report("Choosing an engine")
        return choose_engine(model_format, quant, load, bool(cuda_gpus(gpus)), folder)

    def vet(folder: ModelFolder | None) -> None:
        if folder is None:
            choose("GGUF", None if bits is None else spec.quant)
            return
        choice = choose(folder.declared_format or "F16", spec.quant, folder)
        plugin_of(ENGINES[choice.engine]).vet(folder, spec.quant)
        if bits is not None:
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
    return model, choice


def _with_draft(
    model: Located, engine: EngineSpec, load: Load, gpus: tuple[Gpu, ...], report: Report
) -> Located:
    """The model with the files of its draft model, which runs on the same engine."""
    if not engine.speculates:
        raise BadInput(f"{engine.title} cannot speculate. Drop --draft, or use another --engine.")
    name = pairing.draft_model_name(load)
    if name is None:
        return model
    try:
        draft, _ = _locate_and_choose(
            replace(load, model=name, engine=engine.name, check_room=False), gpus, report
        )
    except BadInput as error:
        raise BadInput(
            f"The draft model must run on {engine.title}, as {model.name} does here. {error}", error.quote
        ) from None
    pairing.check_vocabularies(model, draft)
    return model._replace(draft=draft)


def _unused_gpu_note(
    engine: BasicEngine, plugin: EnginePlugin, gpus: tuple[Gpu, ...], choice: Choice
) -> str | None:
    """Why the model is on the CPU beside a GPU. A display chip with no known roofs does not count."""
    useful = [gpu for gpu in gpus if gpu.vendor in ("NVIDIA", "Apple") or gpu.nominal.bandwidth]
    if not useful or engine.info.gpus or engine.info.elsewhere:
        return None
    note = plugin.why_on_cpu(useful[0])
    return f"{note} {choice.reason}. {choice.remedy}" if choice.remedy else note
