"""The SDK's log records, through the parser that reads its files."""

from collections.abc import Sequence

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import job_voice, pause_voice
from flopledger.core.frames import ID
from flopledger.core.sdk import PHASES, SDK_FORMAT
from flopledger.ingest.formats.sdk import Records
from flopledger.ingest.otlp.batch import Batch, Tally


def add_sdk_records(batch: Batch, texts: Sequence[tuple[Tally, str]]) -> None:
    if not texts:
        return
    records = Records()
    for tally, text in texts:
        try:
            status = records.add(text)
        except InputError as error:
            tally.reject("bad_sdk_record", error)
            continue
        # The other ranks speak too seldom to vouch for a silence.
        if status["is_timeline"] and not status["state"]:
            batch.hear(job_voice(status["job"]), status["time"])
            if status["doing"] in PHASES:
                batch.hear(pause_voice(status["job"]), status["time"])
    # One stream for a run, however many ranks and attempts it has.
    runs = {row["job"] for row in records.ranks}
    streams = {run: batch.stream(SDK_FORMAT, "", writer=run) for run in runs}
    for run, stream in streams.items():
        batch.streams[stream]["path"] = f"the SDK in {run}"
    for table, frame in records.frames().items():
        own = pl.Series("stream", [streams[run] for run in frame["job"]], ID)
        batch.facts[table].append(frame.replace_column(0, own))
