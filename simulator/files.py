"""Writes a simulation into a folder, at once or as it happens."""

import io
from pathlib import Path

import polars as pl

from flopledger.simulator.formats import flight_recorder, inventory, sacct
from flopledger.simulator.history import History, Records
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Run


def write_files(simulated: Run | History, folder: Path, recording: Recording) -> None:
    history = History.of(simulated) if isinstance(simulated, Run) else simulated
    FolderWriter(Records(history, recording), folder).write(history.start_s, history.end_s)


class FolderWriter:
    def __init__(self, records: Records, folder: Path) -> None:
        self._records, self._folder = records, folder
        self._paths: dict[str, Path] = {}

    def write(self, from_s: float, to_s: float) -> None:
        """Adds a span to what the folder holds."""
        records, formats = self._records, self._records.recording.formats
        history = records.history
        self._folder.mkdir(parents=True, exist_ok=True)
        if "inventory" in formats and not (self._folder / "inventory.csv").exists():
            clusters = (scheduler.cluster for scheduler in history.schedulers)
            self._add_rows("inventory.csv", inventory.rows(clusters))
        if "sacct" in formats:
            self._replace("sacct.txt", sacct.text(history.runs, to_s).encode())
        self._add_rows("events.csv", records.events(from_s, to_s).drop("sender"))
        self._add_lines(records.logs(from_s, to_s).sort("path", maintain_order=True))
        for lines in records.collectives(from_s, to_s):
            self._add_lines(lines)
        for samples in records.samples(from_s, to_s):
            self._add_rows("dcgm.csv", samples)
        if "flight_recorder" in formats:
            self._add_dumps(from_s, to_s)

    def _add_dumps(self, from_s: float, to_s: float) -> None:
        for _, attempt in self._records.history.attempts(from_s, to_s):
            if attempt.has_traced_hang and attempt.end_s < to_s:
                for path, content in flight_recorder.dumps(attempt, self._records.recording):
                    self._replace(path, content)

    def _add_lines(self, lines: pl.DataFrame) -> None:
        """Quickest when each file's lines are together."""
        buffer = io.BytesIO()
        lines.select("text").write_csv(buffer, include_header=False, quote_style="never")
        runs = lines["path"].rle().struct.unnest()
        ends = (lines["text"].str.len_bytes().cast(pl.Int64) + 1).cum_sum()
        content, start = buffer.getbuffer(), 0
        for path, end in zip(runs["value"], ends.gather(runs["len"].cum_sum() - 1), strict=True):
            with self._path(path).open("ab") as file:
                file.write(content[start:end])
            start = end

    def _add_rows(self, name: str, rows: pl.DataFrame) -> None:
        if not rows.is_empty():
            with self._path(name).open("ab") as file:
                rows.write_csv(file, include_header=not file.tell(), float_scientific=False)

    def _replace(self, name: str, content: bytes) -> None:
        """A reader never sees half of it."""
        path = self._path(name)
        hidden = path.with_name(f".{path.name}")
        hidden.write_bytes(content)
        hidden.replace(path)

    def _path(self, name: str) -> Path:
        if name not in self._paths:
            self._paths[name] = self._folder / name
            self._paths[name].parent.mkdir(parents=True, exist_ok=True)
        return self._paths[name]
