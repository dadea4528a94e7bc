"""The first steps of a load: the model's name, its headers and its engine."""

import contextlib

from gputop_llm.core.commands import Load
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.readings import cuda_gpus
from gputop_llm.engines.choice import choose_engine
from gputop_llm.engines.local.fit_check import check_room
from gputop_llm.engines.plugin import plugin_of
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.gguf_header import read_gguf
from gputop_llm.models.formats.quantized_sizes import parse_quant
from gputop_llm.models.hub import with_exl2_branch
from gputop_llm.models.locate import locate
from gputop_llm.models.spec import exl2_bits, parse_spec
from gputop_llm.models.storage import Report
from gputop_llm.sensors.machine_gpus import MachineGpus


class _ReadyToDownload(BaseException):
    """Ends the search for a hub model just before its weights. No handler of faults may catch it."""


def check_files(load: Load, report: Report) -> None:
    """Raises Problem if the model is not there, is damaged, has no engine here, or would not fit."""
    spec = with_exl2_branch(parse_spec(load.model))
    with MachineGpus() as machine:
        gpus = machine.read()
    has_cuda = bool(cuda_gpus(gpus))

    def check_engine(folder: ModelFolder | None, quant: str | None) -> None:
        if quant:
            parse_quant(quant)
        if load.install:  # The load would install an engine that is missing.
            return
        model_format = (folder.declared_format or "F16") if folder else "GGUF"
        choice = choose_engine(model_format, quant, load, has_cuda, folder)
        if folder:
            plugin_of(ENGINES[choice.engine]).vet(folder, quant)

    def stop_before_weights(folder: ModelFolder | None) -> None:
        is_to_be_made = folder is not None or exl2_bits(spec.quant or "") is not None
        check_engine(folder, spec.quant if is_to_be_made else None)
        raise _ReadyToDownload

    with contextlib.suppress(_ReadyToDownload):
        model = locate(spec, report, stop_before_weights)
        check_engine(model.folder, model.quant)
        if model.folder:
            _ = model.folder.tensors
        else:
            read_gguf(model.path)
    if load.check_room and not load.install:
        check_room(load, spec.quant, gpus, lambda form, quant: choose_engine(form, quant, load, has_cuda))
