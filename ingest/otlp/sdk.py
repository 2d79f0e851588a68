"""The SDK's log records, through the parser that reads its files."""

from collections.abc import Sequence

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import job_voice, pause_voice
from flopledger.core.sdk import PHASES, SDK_FORMAT
from flopledger.ingest.formats.sdk import Records
from flopledger.ingest.otlp.batch import Batch


def add_sdk_records(batch: Batch, texts: Sequence[str]) -> None:
    if not texts:
        return
    records = Records()
    for text in texts:
        try:
            status = records.add(text)
        except InputError as error:
            batch.reject("bad_sdk_record", error)
            continue
        # The other ranks speak too seldom to vouch for a silence.
        if status["is_timeline"] and not status["state"]:
            batch.hear(job_voice(status["job"]), status["time"])
            if status["doing"] in PHASES:
                batch.hear(pause_voice(status["job"]), status["time"])
    for table, frame in records.frames().items():
        # One stream for a run, however many ranks and attempts it has.
        for run in frame["job"].unique():
            stream = batch.stream(SDK_FORMAT, "", writer=run)
            batch.streams[stream]["path"] = f"the SDK in {run}"
            batch.add(table, frame.filter(pl.col("job") == run), stream)
