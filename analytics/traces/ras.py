"""What `ncclras` snapshots say of a hang. Counts prove one only by standing still."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.findings import INDIRECT, WEAK
from flopledger.analytics.traces.launch_counts import Counts
from flopledger.analytics.traces.waits import Hang
from flopledger.core.frames import US_PER_S
from flopledger.core.traces import DATED_US

_ADVANCING = "RAS's counts advance between snapshots, so where they differ they show no hang."
_EQUAL = (
    "RAS shows no rank behind, which does not prove health: counts must also advance. Take two "
    "snapshots with `ncclras -f json`, some seconds apart."
)
_ONE_SNAPSHOT = "One snapshot cannot show that the counts stand still; take another to be sure."


@dataclass
class RasVerdict:
    ranks: int | None = None
    hangs: list[Hang] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_snapshots(rows: pl.DataFrame, streams: Mapping[int, Stream]) -> RasVerdict:
    # A text report has no time, and says less than the JSON beside it.
    dated = rows.filter(pl.col("time_us") > DATED_US)
    parts = (dated if len(dated) else rows).partition_by("stream", "time_us", as_dict=True)

    def order(key: tuple[int, int]) -> tuple[int, str, int]:
        return key[1] if key[1] > DATED_US else 0, streams[key[0]].path, key[1]

    launches: list[list[pl.DataFrame]] = []
    for key in sorted(parts, key=order):
        if not (launches and _are_of_one_launch(launches[-1][-1], parts[key])):
            launches.append([])
        launches[-1].append(parts[key])
    verdict = RasVerdict()
    for snapshots in launches:
        _judge(snapshots, verdict)
    return verdict


def _are_of_one_launch(one: pl.DataFrame, other: pl.DataFrame) -> bool:
    names = set(one["comm"]), set(other["comm"])
    return "" in names[0] | names[1] or not names[0].isdisjoint(names[1])


def _judge(snapshots: list[pl.DataFrame], verdict: RasVerdict) -> None:
    last = snapshots[-1]
    counts = Counts(last)
    verdict.ranks = max(verdict.ranks or 0, counts.ranks)
    # Two copies of one moment are one snapshot.
    earlier = [
        one for one in snapshots[:-1] if not DATED_US < one["time_us"][0] == last["time_us"][0]
    ]
    still = []
    for one in reversed(earlier):
        if _launches(one) != _launches(last) or not _launches(last):
            break
        still.append(one)
    hang = counts.failed()
    if not hang and earlier and not still and _launches(earlier[-1]) and _launches(last):
        verdict.notes.append(_ADVANCING)
        return
    hang = hang or counts.uneven() or (_all_alike() if still else None)
    if not hang:
        verdict.notes.append(_EQUAL)
        return
    first_us, last_us = (still or [last])[-1]["time_us"][0], last["time_us"][0]
    if last_us > DATED_US:
        hang.start_us, hang.end_us = first_us, last_us
    if still:
        apart = f", over {(last_us - first_us) / US_PER_S:,.0f} s" if hang.start_us else ""
        hang.evidence.append(f"No count moved in {len(still) + 1} RAS snapshots{apart}.")
    elif "dead" not in last["state"]:
        hang.confidence = min(hang.confidence, INDIRECT)
        hang.evidence.append(_ONE_SNAPSHOT)
    verdict.hangs.append(hang)


def _launches(snapshot: pl.DataFrame) -> set[tuple[str, int, int]]:
    return set(snapshot.select("comm", "comm_rank", "launches").drop_nulls().iter_rows())


def _all_alike() -> Hang:
    return Hang(
        kind="hang",
        summary="No collective is being launched, but RAS shows every rank at the same count.",
        action="If no checkpoint or evaluation explains it, collect Flight Recorder dumps: RAS "
        "counts neither what has finished, nor sends and receives.",
        confidence=WEAK,
    )
