"""Analyse the jobs that are only their scheduler's records, many at a time."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.cost.billing import billed
from flopledger.analytics.cost.prices import PriceList
from flopledger.analytics.plain_jobs import plain_results
from flopledger.core.facts import ALLOCATIONS
from flopledger.core.frames import Frames
from flopledger.core.options import Options
from flopledger.core.overlap import overlapped
from flopledger.core.results import JOBS
from flopledger.sql import shelf
from flopledger.sql.store import Store

_JOBS_IN_A_BATCH = 100_000

log = logging.getLogger(__name__)


def plain_batches(
    store: Store, names: pl.Series, streams: Mapping[int, Stream], flags: Options, prices: PriceList
) -> Iterator[tuple[pl.Series, Frames]]:
    """For each batch, the names that are not plain, and the others' results if there are any."""
    names = names.sort()
    slices = (names.slice(at, _JOBS_IN_A_BATCH) for at in range(0, len(names), _JOBS_IN_A_BATCH))
    batches = ((own, shelf.read_between(store, ALLOCATIONS, own)) for own in slices)
    return overlapped(partial(_analysed, streams, flags, prices), batches)


def _analysed(
    streams: Mapping[int, Stream],
    flags: Options,
    prices: PriceList,
    batch: tuple[pl.Series, pl.DataFrame],
) -> tuple[pl.Series, Frames]:
    names, rows = batch
    try:
        results = billed(plain_results(rows, streams, flags), prices)
    except Exception:
        log.debug("a batch of jobs is left to be analysed one by one", exc_info=True)
        return names, {}
    return names.filter(~names.is_in(results[JOBS]["job_id"].implode())), results
