"""What the user has chosen to see of a snapshot, and how the keys move that choice."""

from collections.abc import Callable
from typing import NamedTuple

from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.gpu_choice import only_gpus
from gputop_llm.core.readings import Gpu, GpuProcess


class View(NamedTuple):
    only: tuple[int, ...] = ()
    blocks: bool = False
    read_only: bool = False
    live: bool = True
    """False in a replay, whose processes can be neither watched nor signalled."""
    gpu: str | None = None
    """The selected GPU's label."""
    pid: int | None = None
    """The selected process on that GPU; None while the cursor is among the GPUs."""
    sort: str = "GPU"
    reverse: bool = False
    filter: str = ""
    typing: bool = False
    paused: bool = False


class Row(NamedTuple):
    gpu: Gpu
    process: GpuProcess


class Picture(NamedTuple):
    """All that the monitor's panels are drawn from."""

    snapshot: Snapshot
    view: View
    gpus: tuple[Gpu, ...]
    gpu: Gpu | None
    rows: list[Row]
    """The processes that pass the filter, in order."""
    cursor: int | None
    """The selected one's place in `rows`."""


# Words go from A to Z, and amounts from the largest down.
SORTS: dict[str, Callable[[Row], float | str | None]] = {
    "GPU": lambda row: row.gpu.index + (row.gpu.mig_slice or 0) / 100,
    "PID": lambda row: row.process.pid,
    "user": lambda row: row.process.user,
    "VRAM": lambda row: row.process.memory_bytes,
    "GPU%": lambda row: row.process.gpu_pct,
    "CPU": lambda row: row.process.cpu_pct,
    "age": lambda row: row.process.age_s,
    "command": lambda row: row.process.command or row.process.name,
}
_LARGEST_FIRST = ("VRAM", "GPU%", "CPU", "age")


def is_descending(view: View) -> bool:
    return (view.sort in _LARGEST_FIRST) != view.reverse


def _matches(row: Row, words: list[str]) -> bool:
    """Every word must occur. `gpu:2` stands for that GPU, since a bare 2 is in most PIDs."""
    process, server = row.process, row.process.server
    parts = [str(process.pid), process.user, process.name, process.command]
    parts += [server.kind, server.model, server.address] if server else []
    text = " ".join(filter(None, parts)).casefold()
    places = (f"gpu:{row.gpu.label}", f"gpu:{row.gpu.index}")
    return all(word in places if word.startswith("gpu:") else word in text for word in words)


def _listed(gpus: tuple[Gpu, ...], view: View) -> list[Row]:
    """A process without the sorted figure comes last in either direction. Ties go by VRAM."""
    rows = [Row(gpu, process) for gpu in gpus for process in gpu.processes or ()]
    words = view.filter.casefold().split()
    if words:
        rows = [row for row in rows if _matches(row, words)]
    rows.sort(key=lambda row: (-(row.process.memory_bytes or 0), row.process.pid))
    key = SORTS[view.sort]
    known = [(value, row) for row in rows if (value := key(row)) is not None]
    known.sort(key=lambda pair: pair[0], reverse=is_descending(view))
    return [row for _, row in known] + [row for row in rows if key(row) is None]


def shown_gpus(snapshot: Snapshot, view: View) -> tuple[Gpu, ...]:
    return only_gpus(snapshot.sample.gpus if snapshot.sample else (), view.only)


def picture(snapshot: Snapshot, view: View) -> Picture:
    """Until a GPU is chosen, the selected one is our model's first, or else the first that works."""
    gpus = shown_gpus(snapshot, view)
    ours = snapshot.model.gpus if snapshot.model else ()
    gpu = min(
        gpus, key=lambda gpu: (gpu.label != view.gpu, gpu.uuid not in ours, bool(gpu.fault)), default=None
    )
    rows = _listed(gpus, view)
    places = (at for at, row in enumerate(rows) if row.process.pid == view.pid and row.gpu is gpu)
    return Picture(snapshot, view, gpus, gpu, rows, next(places, None))


def moved(shown: Picture, steps: int) -> View:
    """The cursor runs down the GPUs and on through the processes, and stops at either end."""
    if shown.gpu is None:
        return shown.view
    count = len(shown.gpus)
    start = shown.gpus.index(shown.gpu) if shown.cursor is None else count + shown.cursor
    place = max(0, min(count + len(shown.rows) - 1, start + steps))
    if place < count:
        return shown.view._replace(gpu=shown.gpus[place].label, pid=None)
    return on_process(shown.view, shown.rows[place - count])


def on_process(view: View, row: Row) -> View:
    return view._replace(gpu=row.gpu.label, pid=row.process.pid)


def other_table(shown: Picture) -> View:
    """From a GPU to its first process, and from a process to its GPU."""
    if shown.cursor is not None or not shown.rows:
        return shown.view._replace(pid=None)
    return on_process(shown.view, next((row for row in shown.rows if row.gpu is shown.gpu), shown.rows[0]))


def next_gpu(shown: Picture, step: int) -> View:
    if shown.gpu is None:
        return shown.view
    gpu = shown.gpus[(shown.gpus.index(shown.gpu) + step) % len(shown.gpus)]
    return shown.view._replace(gpu=gpu.label, pid=None)


def charted_gpu(snapshot: Snapshot, view: View) -> Gpu | None:
    """The one GPU that the model's screen charts; None for the model's own devices, or a total of all."""
    gpus = shown_gpus(snapshot, view)
    chosen = next((gpu for gpu in gpus if gpu.label == view.gpu), None)
    is_total_of_all = "," in snapshot.scope.devices and not (snapshot.model and snapshot.model.gpus)
    return chosen or (gpus[0] if gpus and view.only and is_total_of_all else None)


def next_charted(snapshot: Snapshot, view: View, step: int) -> View:
    """Round the GPUs, and back to the model's own devices."""
    labels = [None, *(gpu.label for gpu in shown_gpus(snapshot, view))]
    place = labels.index(view.gpu) if view.gpu in labels else 0
    return view._replace(gpu=labels[(place + step) % len(labels)], pid=None)


def next_sort(view: View, step: int) -> View:
    names = list(SORTS)
    return view._replace(sort=names[(names.index(view.sort) + step) % len(names)], reverse=False)


def entered_row(shown: Picture) -> Row | None:
    """What Enter acts on: the selected process, or else the first server on the selected GPU."""
    if shown.cursor is not None:
        return shown.rows[shown.cursor]
    return next((row for row in shown.rows if row.gpu is shown.gpu and row.process.server), None)


def window(count: int, room: int, cursor: int) -> range:
    """The places of the page that holds the cursor. Paging sends far less to the terminal than scrolling."""
    room = max(1, room)
    start = max(0, min(cursor // room * room, count - room))
    return range(start, min(count, start + room))
