"""What all the ranks of each launch sent, beyond the timeline that its attempts came from."""

from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.sdk import blocks
from flopledger.analytics.sdk.lateness import on_job_clock
from flopledger.analytics.sdk.launches import SdkLaunch
from flopledger.core.frames import Frames, with_epoch_us
from flopledger.core.sdk import SDK_COLLECTIVES, SDK_STEPS


class RankTelemetry(NamedTuple):
    launch: SdkLaunch
    rows: pl.DataFrame
    block_steps: int
    blocks: pl.DataFrame
    calls: pl.DataFrame
    """Its collectives, on one clock."""


def rank_telemetry(job: Job, facts: Frames) -> list[RankTelemetry]:
    if not (launches := blocks.launches_of(job.attempts)):
        return []
    size = blocks.block_steps(launches)
    rows, calls = (with_epoch_us(facts.get(t, t.empty())) for t in (SDK_STEPS, SDK_COLLECTIVES))
    found = []
    for launch in launches:
        own = rows.join(launch.ranks, on="process", how="semi")
        summed = blocks.in_blocks(launch, own, size)
        found.append(RankTelemetry(launch, own, size, summed, on_job_clock(launch, calls, summed)))
    return found
