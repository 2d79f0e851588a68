"""What all the ranks of each launch sent, beyond the timeline that its attempts came from."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.findings import Finding
from flopledger.analytics.sdk import blocks
from flopledger.analytics.sdk.lateness import on_job_clock
from flopledger.analytics.sdk.launches import SdkLaunch
from flopledger.analytics.stragglers.launches import Launch
from flopledger.analytics.traces.timing import as_collectives
from flopledger.core.frames import Frames, with_epoch_us
from flopledger.core.operations import BATCH, nccl_name
from flopledger.core.places import Places
from flopledger.core.sdk import SDK_COLLECTIVES, SDK_STEPS

_MIN_CALLS_A_RANK = 8


class RankTelemetry(NamedTuple):
    launch: SdkLaunch
    rows: pl.DataFrame
    block_steps: int
    blocks: pl.DataFrame
    calls: pl.DataFrame
    """Its collectives, on one clock."""

    @property
    def collectives(self) -> int:
        return self.calls.filter(~pl.col("is_p2p")).select("group", "seq").n_unique()

    @property
    def is_plain(self) -> bool:
        """One group with no durations, as in data-parallel training on Gloo. There the ranks' step
        timers are needed to tell who is late; any other layout is the attribution's to judge."""
        calls = self.calls
        is_on_gpus = calls["gpu_model"].ne("").any()
        return not (is_on_gpus or calls["is_p2p"].any()) and calls["group"].n_unique() <= 1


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


def traced_launches(sent: Sequence[RankTelemetry], others: Sequence[Launch]) -> list[Launch]:
    """`others` without the dumps' copies of the same calls, and the SDK's where no better source
    covers the time. Otherwise a delay would be counted twice."""
    chosen = list(others)
    for one in sent:
        if len(one.calls) < _MIN_CALLS_A_RANK * len(one.launch.ranks):
            continue
        first_us, last_us = one.launch.ranks["opened_us"][0], one.launch.last_heard_us
        rivals = [
            o for o in chosen if o.span_us and o.span_us[0] < last_us and first_us < o.span_us[1]
        ]
        if all(rival.is_by_rank for rival in rivals):
            chosen = [other for other in chosen if all(other is not rival for rival in rivals)]
            chosen += [] if one.is_plain else [Launch(_as_traced(one.calls))]
    return chosen


def name_gpus(finding: Finding, sent: Sequence[RankTelemetry], places: Places) -> None:
    """A rank knows its GPU's UUID, whereas its index may count only the GPUs that it can see."""
    start_us, end_us = finding.start_us, finding.end_us
    if not (finding.ranks and start_us and end_us):
        return
    for launch in (one.launch for one in sent):
        if start_us >= launch.last_heard_us or end_us <= launch.ranks["opened_us"][0]:
            continue
        own = launch.ranks.filter(pl.col("rank").is_in(finding.ranks), pl.col("gpu_uuid") != "")
        hosts = {places.host_of(host, end_us) for host in own["host"]}
        if len(own) == len(finding.ranks) and hosts == set(finding.hosts):
            finding.gpus = sorted(set(own["gpu_uuid"]))
            return


def _as_traced(calls: pl.DataFrame) -> pl.DataFrame:
    seq, is_p2p = pl.col("seq"), pl.col("is_p2p")
    member = ("group", "rank")
    calls = (
        calls.drop_nulls(("comm_rank", "comm_size"))
        .sort("rank", "time_us", "record")
        .with_columns(pl.col("op").replace({op: nccl_name(op) for op in calls["op"].unique()}))
        # A batch of sends and receives has an entry for each, and one that closes it.
        .filter((pl.col("op") != BATCH) | (pl.len().over(*member, "is_p2p", "seq") == 1))
        .filter(is_p2p | pl.struct(*member, "is_p2p", "seq").is_last_distinct())
    )
    samples = (
        calls.filter(~is_p2p)
        .select("group", "is_p2p", "seq")
        .unique()
        .sort("seq")
        .with_columns(unsampled=(seq.diff() - 1).fill_null(0).cum_sum().over("group"))
    )
    peers = calls.select("group", peer="rank", comm_peer="comm_rank").unique()
    is_timed = pl.col("duration_us").is_not_null() & pl.col("end_us").is_not_null()
    calls = (
        calls.join(samples, on=("group", "is_p2p", "seq"), how="left", maintain_order="left")
        .join(peers, on=("group", "peer"), how="left", maintain_order="left")
        .with_columns(
            pl.col("description").replace("undefined", None),
            comm="group",
            seq=pl.when(is_p2p).then("record").otherwise("seq"),
            peer="comm_peer",
            time=pl.when(is_timed).then("end_us").otherwise("time_us"),
            duration_us=pl.when(is_timed).then("duration_us"),
            gpu_timed=is_timed,
        )
    )
    # Each kind is numbered apart, and skips its share of what lies between two samples.
    share = seq.n_unique().over("group", "is_p2p", "op") / seq.n_unique().over("group", "is_p2p")
    skipped = calls.select((pl.col("unsampled") * share).round().fill_null(0).cast(pl.Int64))
    return as_collectives(calls).with_columns(seq + skipped.to_series())
