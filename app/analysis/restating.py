"""Give stored results new prices and labels, without the telemetry that they were made from."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.cost.billing import billed, unbilled
from flopledger.analytics.cost.prices import PriceList
from flopledger.analytics.settings import job_settings
from flopledger.core.frames import REAL, TEXT
from flopledger.core.results import JOB_LABELS, RESULT_TABLES
from flopledger.sql import publishing
from flopledger.sql.store import Store

_JOBS_AT_ONCE = 500


class Restatement(NamedTuple):
    job: Job
    flat_price: float | None
    fingerprint: int


def restate(store: Store, jobs: Sequence[Restatement], prices: PriceList, after_run: int) -> None:
    schema = {"job_id": TEXT, "price": REAL, **dict.fromkeys(JOB_LABELS, TEXT)}
    for at in range(0, len(jobs), _JOBS_AT_ONCE):
        some = jobs[at : at + _JOBS_AT_ONCE]
        fingerprints = {one.job.job_id: one.fingerprint for one in some}
        rows = [
            (job.job_id, price, *map(job_settings(job).get, JOB_LABELS)) for job, price, _ in some
        ]
        stored = {table: store.read_job_rows(table, fingerprints) for table in RESULT_TABLES}
        results = billed(unbilled(stored, pl.DataFrame(rows, schema, orient="row")), prices)
        publishing.publish(store, results, fingerprints, after_run)
