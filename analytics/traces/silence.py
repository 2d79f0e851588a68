"""A hang seen only as collectives that stop. The Inspector records none that did not finish."""

import polars as pl

from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.findings import WEAK, name_ranks
from flopledger.analytics.segments.summary import JudgedLaunch
from flopledger.analytics.stragglers.launches import Launch
from flopledger.analytics.traces.waits import Hang
from flopledger.core.frames import US_PER_S

_FLOOR_US = 120 * US_PER_S
_LONGEST_GAPS = 3
_CLOCK_SLACK_US = 60 * US_PER_S
_MIN_RECORDS = 20
_MAX_HOSTS = 4


def silent_hang(attempt: Attempt, launch: JudgedLaunch, unsampled_us: int = 0) -> Hang | None:
    """For an attempt that failed or has stalled, and the last launch in it."""
    if not launch.span_us or not attempt.end_us or launch.records < _MIN_RECORDS:
        return None
    last_us = launch.span_us[1]
    # Tracing can be switched off, and then the job goes on.
    progress_us = [
        *attempt.steps["end_us"].tail(1).drop_nulls(),
        *(p.end_us for p in attempt.phases),
    ]
    if max(progress_us, default=0) > last_us + _CLOCK_SLACK_US + unsampled_us:
        return None
    silence_us = attempt.end_us - last_us
    if silence_us < max(_FLOOR_US, 2 * unsampled_us):
        return None
    if silence_us < _LONGEST_GAPS * launch.longest_gap_us:
        return None
    return Hang(
        kind="hang",
        summary=f"Collectives stopped for {silence_us / US_PER_S:,.0f} s, and their records "
        "cannot tell which rank stopped them.",
        action="Set TORCH_NCCL_DUMP_ON_TIMEOUT=1 for Flight Recorder dumps, or run "
        "`ncclras -f json` while the job hangs: either names the rank.",
        confidence=WEAK,
        start_us=max([last_us, *progress_us]),
        end_us=attempt.end_us,
        evidence=[
            "The Inspector records only what finished, so a rank that stopped looks like those "
            "that wait for it.",
            *([] if unsampled_us else _first_to_stop(launch)),
        ],
    )


def _first_to_stop(launch: Launch) -> list[str]:
    """A lead and no more, since records get lost: who finished least of what its like finished."""
    series = (
        launch.collectives.filter(~pl.col("is_p2p"))
        .group_by("process", "host", "comm", "comm_size", "op")
        .agg(pl.col("seq").max(), pl.col("time_us").max())
    )
    # Of each process, the kind of collective that it runs most.
    busiest = series.sort("seq", "comm", "op").unique("process", keep="last")
    seq, like = pl.col("seq"), ("comm_size", "op")
    behind = busiest.filter(seq == seq.min().over(like), seq < seq.median().over(like))
    if behind.is_empty():
        return []
    rank_of = launch.global_ranks()
    ranks = sorted(rank_of[process] for process in behind["process"] if process in rank_of)
    hosts = sorted(set(behind["host"]) - {""})
    who = name_ranks(ranks) if ranks else f"{len(behind)} process(es)"
    where = f", on {', '.join(hosts)}" if 0 < len(hosts) <= _MAX_HOSTS else ""
    return [f"The fewest collectives were finished by {who}{where}; look there first."]
