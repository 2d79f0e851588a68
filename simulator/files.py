"""Writes a simulation into a folder."""

from pathlib import Path

import polars as pl

from flopledger.simulator.formats import flight_recorder, inspector
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Run


def append_lines(folder: Path, lines: pl.DataFrame) -> None:
    texts = lines.group_by("path", maintain_order=True).agg(pl.col("text").str.join("\n"))
    for path, text in texts.iter_rows():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with (folder / path).open("a") as file:
            print(text, file=file)


def write_files(run: Run, folder: Path, recording: Recording) -> None:
    for attempt in run.attempts:
        for lines in inspector.lines(attempt, recording):
            append_lines(folder, lines)
        if attempt.failure and attempt.failure.hangs and "flight_recorder" in recording.formats:
            for path, content in flight_recorder.dumps(attempt, recording):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(content)
