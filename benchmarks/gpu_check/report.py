"""The check's findings, written after every line so that a step that is cut off still leaves them."""

import json
import tarfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gputop_llm.core.events import Ended, Event
from gputop_llm.core.recording import FORMAT, CommandName, Header, encode
from gputop_llm.core.recording import VERSION as RECORDING_VERSION
from gputop_llm.core.text import one_line
from gputop_llm.models.storage import writing
from gputop_llm.store.provenance import now_text, program_version

VERSION = 1


class Report:
    def __init__(self, folder: Path, toy: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._toy, self._step = folder, toy, ""
        self._steps: dict[str, list[dict[str, str]]] = {}
        self.failures = 0
        # Steps can be run one at a time, into one report.
        if (folder / "report.json").exists():
            earlier = json.loads((folder / "report.json").read_text())
            if (earlier.get("version"), earlier.get("toy")) != (VERSION, toy):
                raise SystemExit(
                    f"{folder} holds a report of another version or size. Give --out a new folder."
                )
            self._steps = earlier["steps"]

    def begin(self, step: str) -> None:
        self._step, self._steps[step] = step, []
        print(f"== {step}", flush=True)

    def note(self, name: str, detail: object) -> None:
        self._add("note", name, str(detail))

    def check(self, name: str, passed: bool, detail: str, speed: bool = False) -> None:
        """A `speed` check means nothing at toy size, and is only noted there."""
        if speed and self._toy:
            self.note(f"{name} (not judged at toy size)", detail)
            return
        self.failures += not passed
        self._add("pass" if passed else "FAIL", name, detail)

    def record(self, name: str, command: CommandName, events: Sequence[Event]) -> None:
        """A recording that `replay` opens. At toy size its name says that it measures nothing."""
        header = Header(FORMAT, RECORDING_VERSION, program_version(), command, now_text())
        lines = [msgspec.json.encode(header) + b"\n", *map(encode, [*events, Ended(events[-1].t)])]
        self._write(f"{'toy-' if self._toy else ''}{name}.jsonl", b"".join(lines))

    def archive(self, target: Path) -> None:
        """The report and the recordings of every step so far, those of earlier commands included."""
        target.parent.mkdir(parents=True, exist_ok=True)
        files = sorted(
            [
                *self._folder.glob("report.md"),
                *self._folder.glob("report.json"),
                *self._folder.glob("*.jsonl"),
            ]
        )
        with writing(target) as partial, tarfile.open(partial, "w:gz") as archive:
            for file in files:
                archive.add(file, f"gpu-report/{file.name}")

    def _add(self, status: str, name: str, detail: str) -> None:
        detail = one_line(detail)
        print(f"{status}  {name}: {detail}", flush=True)
        self._steps[self._step].append({"status": status, "name": name, "detail": detail})
        self._write(
            "report.json",
            json.dumps({"version": VERSION, "toy": self._toy, "steps": self._steps}, indent=1).encode(),
        )
        lines = [
            "# gputop-llm GPU check" + (", toy size: no figure here is a measurement" if self._toy else "")
        ]
        for step, rows in self._steps.items():
            # Indented, so that an error's text stays text.
            lines += [
                "",
                f"## {step}",
                "",
                *(f"    {row['status']}  {row['name']}: {row['detail']}" for row in rows),
            ]
        self._write("report.md", "\n".join([*lines, ""]).encode())

    def _write(self, name: str, content: bytes) -> None:
        with writing(self._folder / name) as partial:
            partial.write_bytes(content)
