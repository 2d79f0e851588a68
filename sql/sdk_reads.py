"""Read the SDK's tables, summing in the store what would be too much to hold."""

from collections.abc import Collection

import polars as pl

from flopledger.core.frames import Frames
from flopledger.core.sdk import LOSS, SDK_COLLECTIVES, SDK_STEPS, STEP
from flopledger.sql.store import COMMITTED, Store

MAX_COLLECTIVES = 4_000_000

_OF_RUN = f"FINAL WHERE job = %(run)s AND {COMMITTED}"
_SUMS = ", ".join(
    f"sum(s.{name}) AS {name}"
    for name in ("count", "own_us", "gpu_us", "wait_us", "gc_us", "value")
)


def read_ranks_telemetry(store: Store, runs: Collection[str], block_steps: int) -> Frames:
    """Every rank's steps in blocks, each phase's longest report, and the latest collectives."""
    steps, calls = [SDK_STEPS.empty()], [SDK_COLLECTIVES.empty()]
    for run in sorted(runs):
        summed = store.frame(
            f"SELECT process, '{STEP}' AS kind, max(s.`index`) AS `index`, max(s.time) AS time, "
            f"{_SUMS} FROM sdk_steps AS s {_OF_RUN} AND s.kind = '{STEP}' "
            f"GROUP BY process, intDiv(s.`index`, {int(block_steps)})",
            {"run": run},
        )
        # The hour keeps apart the launches, which count their steps alike.
        longest = (
            f"{_OF_RUN} AND kind NOT IN ('{STEP}', '{LOSS}') ORDER BY length_us DESC, process "
            "LIMIT 4 BY kind, `index`, toStartOfHour(time)"
        )
        steps += [SDK_STEPS.conform(summed), store.select(SDK_STEPS, longest, run=run)]
        latest = f"{_OF_RUN} ORDER BY job DESC, time DESC LIMIT {MAX_COLLECTIVES}"
        calls.append(store.select(SDK_COLLECTIVES, latest, run=run))
    return {SDK_STEPS: pl.concat(steps), SDK_COLLECTIVES: pl.concat(calls)}
