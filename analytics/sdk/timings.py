"""Findings from the ranks' own timings: a slow rank, a slow loader, and garbage collection."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from flopledger.analytics.findings import DIRECT, INDIRECT, Finding, name_ranks
from flopledger.analytics.ledger.bookkeeper import Delay
from flopledger.analytics.sdk.launches import SdkLaunch
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.places import Places
from flopledger.core.remedies import describe, take_out
from flopledger.core.results import Party

MIN_SHARE = 0.02
# A rank is slow where it is late in all but one of this many blocks in a row.
RUN_BLOCKS = 10
_SPREADS = 3
_MAD_TO_SIGMA = 1.4826
_MIN_PAUSES = 3
_NOTABLE_PAUSE_US = 100_000


@dataclass
class Timings:
    findings: list[Finding] = field(default_factory=list)
    delays: list[Delay] = field(default_factory=list)
    explained_ranks: set[int] = field(default_factory=set)
    """Those that are late because of their data or their garbage collection."""
    stepping_us: float = 0
    could_tell: bool = False
    """Every rank's calls were on record for long enough to show a slow one."""


def judge_timings(launch: SdkLaunch, late: pl.DataFrame, places: Places, gpus: int) -> Timings:
    """`late` comes from `lateness`."""
    judge = _Judge(launch, late, places, gpus)
    if not judge.late.is_empty():
        judge.slow_ranks()
        judge.slow_loaders()
    judge.garbage_collection()
    return judge.found


def pause_note(launches: Sequence[SdkLaunch]) -> str | None:
    """For pauses that cost too little to be a finding, or that all ranks take together."""
    ranks = pl.concat(launch.ranks for launch in launches)
    totals = ranks.group_by("rank").agg(pl.col("gc_us").sum(), pl.col("longest_gc_us").max())
    rank, gc_us, longest_us = totals.sort("gc_us", -pl.col("rank")).row(-1)
    lasted_us = sum(one.last_heard_us - one.ranks["opened_us"][0] for one in launches)
    if longest_us < _NOTABLE_PAUSE_US and gc_us <= MIN_SHARE / 2 * lasted_us:
        return None
    return (
        f"Garbage collection paused rank {rank} most: {gc_us / US_PER_S:,.2f} s in all, and "
        f"{longest_us / 1e3:,.0f} ms at the longest."
    )


def joined(findings: Sequence[Finding]) -> list[Finding]:
    """A fault that outlasts a restart is one finding, in the words of its costliest attempt."""
    alike = defaultdict(list)
    for finding in findings:
        alike[finding.kind, *finding.ranks, *finding.hosts].append(finding)
    return [
        replace(
            max(own, key=lambda finding: finding.cost_gpu_hours or 0),
            start_us=own[0].start_us,
            end_us=own[-1].end_us,
            cost_gpu_hours=sum(finding.cost_gpu_hours or 0 for finding in own),
            evidence=list(dict.fromkeys(line for one in own[-3:] for line in one.evidence)),
        )
        for own in alike.values()
    ]


class _Judge:
    def __init__(self, launch: SdkLaunch, late: pl.DataFrame, places: Places, gpus: int) -> None:
        self.launch, self.places, self.gpus = launch, places, gpus
        self.found = Timings()
        # The first step warms up, and is not judged.
        self.late = late.filter(pl.col("index") > 0)
        self.stepping_us = float(self.late.unique("block")["usual_us"].sum())
        self.found.stepping_us = float(late.unique("block")["usual_us"].sum())

    def slow_ranks(self) -> None:
        shown = self.late.drop_nulls("late_us").with_columns(
            share=pl.col("late_us") / pl.col("usual_us")
        )
        by_calls = shown.filter("is_by_calls")["block"].n_unique()
        self.found.could_tell = by_calls >= RUN_BLOCKS
        slow = _persistent(shown.filter("is_by_calls") if self.found.could_tell else shown)
        # The job waits only for the slowest, so slow ranks share that one delay.
        late_us = pl.col("late_us").clip(0, 2 * pl.col("late_us").median().over("rank"))
        slow = slow.with_columns(late_us=late_us).with_columns(
            charge_us=(late_us * (late_us.max() / late_us.sum()).over("block")).fill_nan(0)
        )
        for (rank,), own in slow.group_by("rank", maintain_order=True):
            self._slow_rank(int(rank), own)

    def _slow_rank(self, rank: int, own: pl.DataFrame) -> None:
        # Collectives come in samples, which stand for the steps between them too. The first step
        # warms up and is not judged, but a rank that is slow in the second was so from the start.
        before = own["index"][0] - own["count"][0]
        steps = own["index"][-1] - before + (before == 0)
        each_us = float(own["charge_us"].sum()) / float(own["count"].sum())
        delay_us = round(each_us * steps)
        if delay_us < MIN_SHARE / 2 * self.stepping_us:
            return
        start_us, end_us = round(own["time_us"][0] - own["usual_us"][0]), own["time_us"][-1]
        if before == 0:
            start_us = min(start_us, self.launch.first_step_us or start_us)
        share = float(own["late_us"].sum()) / float(own["usual_us"].sum())
        place = self.places.locate(own["host"][0], start_us)
        late_ms = float(own["late_us"].sum()) / float(own["count"].sum()) / 1e3
        is_by_calls = own["is_by_calls"].any()
        how = "called its collectives" if is_by_calls else "was ready, by its step timer,"
        self.found.delays.append(Delay(start_us, end_us, delay_us))
        self.found.findings.append(
            Finding(
                kind="slow_rank",
                summary=f"Rank {rank} on {describe(place)} is slow, and the others wait for it "
                f"{share:.0%} of the time.",
                action=f"Check the clocks, temperature and other processes on {place.host}, and "
                f"what rank {rank} alone does. {take_out([place], f'rank {rank} is slow')}",
                confidence=DIRECT if is_by_calls else INDIRECT,
                ranks=[rank],
                hosts=[place.host],
                gpus=self._gpus_of(rank),
                start_us=start_us,
                end_us=end_us,
                cost_gpu_hours=delay_us * self.gpus / US_PER_HOUR,
                slowdown=1 / (1 - share) if share < 1 else None,
                evidence=[
                    f"Rank {rank} {how} {late_ms:,.0f} ms after its peers, over {steps:,} steps.",
                    "Neither its wait for data nor garbage collection accounts for that.",
                ],
            )
        )

    def slow_loaders(self) -> None:
        """The ledger has this time already, as `data_wait`."""
        totals = self.late.group_by("rank", "host").agg(pl.col("waited_us", "wait_us").sum())
        waited_us = pl.col("waited_us")
        slow = totals.filter(
            waited_us >= MIN_SHARE * self.stepping_us,
            waited_us > 3 * waited_us.quantile(0.5, "lower"),
        ).sort("rank")
        if slow.is_empty():
            return
        own = self.late.join(slow, on="rank", how="semi")
        delay_us = float(own.group_by("block").agg(waited_us.max())["waited_us"].sum())
        who = name_ranks(slow["rank"].to_list())
        self.found.explained_ranks.update(slow["rank"])
        self.found.findings.append(
            Finding(
                kind="data_stall",
                summary=f"The job waits {delay_us / self.stepping_us:.0%} of the time for the data "
                f"of {who}.",
                action=f"Look at the shards, the loader's workers and the storage of {who}.",
                confidence=DIRECT,
                cost_gpu_hours=delay_us * self.gpus / US_PER_HOUR,
                evidence=[
                    f"Rank {rank} on {host} waited {wait_us / US_PER_S:,.1f} s for its batches, "
                    f"{more_us / US_PER_S:,.1f} s more than its peers."
                    for rank, host, more_us, wait_us in slow.head(8).rows()
                ],
                **self._extent(),
            )
        )

    def garbage_collection(self) -> None:
        paused_us = pl.col("paused_us")
        worst = self.late.group_by("block").agg(paused_us.max(), pl.col("usual_us").first())
        delay_us = round(worst["paused_us"].sum())
        pauses = len(worst.filter(paused_us >= MIN_SHARE * pl.col("usual_us")))
        if pauses >= _MIN_PAUSES and delay_us >= MIN_SHARE * self.stepping_us:
            self._pauses(delay_us)

    def _pauses(self, delay_us: int) -> None:
        paused_us = pl.col("paused_us")
        totals = self.late.group_by("rank", "host").agg(paused_us.sum()).sort("rank")
        most = totals.filter(paused_us >= paused_us.max() / 3)
        # When all ranks do it in turn, none is to blame.
        blamed = most if 2 * len(most) <= len(totals) else most.clear()
        ranks = blamed["rank"].to_list()
        self.found.explained_ranks.update(most["rank"])
        who = name_ranks(ranks) if ranks else "the ranks in turn"
        extent = self._extent()
        longest_us = self.launch.ranks["longest_gc_us"].sort()[-1]
        self.found.delays.append(
            Delay(extent["start_us"], extent["end_us"], delay_us, charged_to=Party.USER)
        )
        self.found.findings.append(
            Finding(
                kind="pauses",
                summary=f"Garbage collection pauses {who}, and the others wait "
                f"{delay_us / self.stepping_us:.0%} of the time.",
                action="Call gc.disable(), and gc.collect() on all ranks at the same step.",
                confidence=DIRECT,
                ranks=ranks,
                hosts=sorted({self.places.host_of(h, extent["start_us"]) for h in blamed["host"]}),
                cost_gpu_hours=delay_us * self.gpus / US_PER_HOUR,
                evidence=[
                    f"Pauses that other ranks did not share came to {delay_us / US_PER_S:,.1f} s, "
                    f"and the longest was {longest_us / 1e3:,.0f} ms."
                ],
                **extent,
            )
        )

    def _extent(self) -> dict[str, Any]:
        start_us = (pl.col("time_us") - pl.col("usual_us")).min().cast(pl.Int64)
        return self.late.select(start_us=start_us, end_us=pl.col("time_us").max()).row(
            0, named=True
        )

    def _gpus_of(self, rank: int) -> list[str]:
        own = self.launch.ranks.filter(pl.col("rank") == rank, pl.col("gpu_uuid") != "")
        return own["gpu_uuid"].to_list()


def _persistent(rows: pl.DataFrame) -> pl.DataFrame:
    """Each slow rank's blocks, from the first of its late runs to the last."""
    if rows.is_empty():
        return rows
    share = pl.col("share")
    # Differences between neighbouring blocks measure the noise, whatever a rank's level.
    jitter = rows.select(share.diff().over("rank").abs().median()).item() or 0.0
    bar = max(MIN_SHARE, _SPREADS * _MAD_TO_SIGMA * jitter / 2**0.5)
    rows = rows.with_columns(is_late=share > bar)
    late_of_run = pl.col("is_late").cast(pl.Int32).rolling_sum(RUN_BLOCKS)
    ends_run = (late_of_run >= RUN_BLOCKS - 1).fill_null(False)
    is_in_run = (
        ends_run.cast(pl.Int8).reverse().rolling_max(RUN_BLOCKS, min_samples=1).reverse() == 1
    )
    rows = rows.with_columns(is_slow=(is_in_run & pl.col("is_late")).over("rank"))
    marks = pl.col("is_slow").cast(pl.Int8)
    slow = rows.filter(((marks.cum_max() == 1) & (marks.cum_max(reverse=True) == 1)).over("rank"))
    # Culprits are the few. Where more than half are late, it is the rest that are early.
    return slow if 2 * slow["rank"].n_unique() <= rows["rank"].n_unique() else slow.clear()
