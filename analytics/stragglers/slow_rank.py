"""Stage two: find the ranks that are persistently slow.

Ranks in step spend the same time in all, so the one that works longest communicates least. Its
victims arrive late elsewhere, but have waited for it first. A rank is therefore blamed only if,
over all its communicators together, it waits less than its peers in every one of them.
"""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from flopledger.analytics.findings import DIRECT, INDIRECT, Finding
from flopledger.analytics.ledger import Delay
from flopledger.analytics.stragglers import windows
from flopledger.analytics.stragglers.launches import Launch, linked_comms
from flopledger.analytics.stragglers.overlap import lost_share_of_waits
from flopledger.core.frames import S_PER_HOUR, US_PER_S

MIN_SHARE = 0.02
MIN_WINDOWS = 5
MIN_Z = 6
# Healthy GPUs differ a little for good, and among thousands some differ most.
_MIN_SPREADS = 4
_MIN_RANKS_FOR_SPREAD = 16
_MAX_LUCK = 1e-3
_MAX_LUCK_WHEN_NOISY = 1e-5
_MAD_TO_SIGMA = 1.4826

_TOO_FEW = "The NCCL records are too few, or from too few ranks, to judge whether a rank is slow."
_PIPELINE = (
    "One rank is late in each of several groups that no record links, as in a pipeline with one "
    "slow stage replica. Which is the source cannot be told without point-to-point records "
    "(Inspector from NCCL 2.30), so nobody is blamed."
)
_NOBODY = "No rank is persistently slower than its peers in the NCCL records."
_BLURRED = "The NCCL records single out no slow rank, but are too few or too noisy to rule one out."
_UNTIMED = "The NCCL records single out no slow rank, but without their times they can miss one."
_WHOLE_GROUP = (
    "No single rank is slow, but all the ranks of one group are persistently late together. That "
    "is a slow host or a replica with more work; the NCCL records cannot tell which."
)


@dataclass
class SlowRanks:
    findings: list[Finding] = field(default_factory=list)
    delays: list[Delay] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Suspect(NamedTuple):
    process: str
    windows: pl.DataFrame
    """Those of its slow stretch."""
    share: float
    z: float


def find_slow_ranks(launch: Launch, gpus: int) -> SlowRanks:
    records = windows.timed_records(launch)
    if records.is_empty():
        return SlowRanks(notes=[_TOO_FEW])
    regular = windows.regular_collectives(records, is_timed=bool(launch.span_us))
    peers = _peer_groups(records, regular)
    leads = _leads(windows.process_windows(records, regular), peers).join(
        windows.window_lengths(records).filter(pl.col("length_us") > 0), on="window"
    )
    if leads["window"].n_unique() < MIN_WINDOWS:
        return SlowRanks(notes=[_TOO_FEW])
    leads = leads.sort("process", "window")
    suspects = _suspects(leads)
    if not suspects:
        return SlowRanks(notes=[_why_nobody(leads) if launch.span_us else _UNTIMED])
    if _could_be_one_pipeline(suspects, peers, records):
        return SlowRanks(notes=[_PIPELINE])
    if launch.span_us:
        suspects = [_less_overlap(suspect, regular) for suspect in suspects]
    return _priced(suspects, launch, peers, gpus)


def _peer_groups(records: pl.DataFrame, regular: pl.DataFrame) -> pl.DataFrame:
    """Members of the communicators whose ranks do like work.

    Those move real data, carry no sends, and are of a kind that every process has. That leaves
    out the groups that span pipeline stages, where unequal work is by design.
    """
    with_p2p = records.filter("is_p2p").select("comm").unique()
    bulk = regular.filter(pl.col("bytes") >= windows.BULK_BYTES).join(
        with_p2p, on="comm", how="anti"
    )
    members = bulk.select("process", "comm", "comm_size").unique()
    everyone = pl.col("process").n_unique().over("comm_size") >= 0.9 * regular["process"].n_unique()
    return members.filter(everyone).filter(pl.len().over("comm") > 1).select("process", "comm")


def _leads(times: pl.DataFrame, peers: pl.DataFrame) -> pl.DataFrame:
    """How much less than its peers each process communicated, in each window.

    `lead_us` is the least over its groups, and over waiting and all communication: a slow link
    shortens a rank's waits, but lengthens its transfers by as much.
    """

    def below_the_others(name: str) -> pl.Expr:
        value = pl.col(name)
        lower, higher = value.quantile(0.5, "lower"), value.quantile(0.5, "higher")
        others = pl.when(value < higher).then(higher).otherwise(lower)
        return (others - value).over("comm", "window")

    return (
        peers.join(times, on="process")
        .filter(pl.len().over("comm", "window") > 1)
        .with_columns(waited=below_the_others("wait_us"), in_all=below_the_others("comm_us"))
        .with_columns(lead_us=pl.min_horizontal("waited", "in_all"))
        .group_by("process", "window")
        .agg(
            pl.col("lead_us").min(),
            in_any_group_us=pl.col("lead_us").max(),
            delay_us=pl.col("in_all").mean(),
        )
    )


def _jitter(lead_us: str) -> pl.Expr:
    """Differences between neighbouring windows measure the noise, whatever a rank's level."""
    return (pl.col(lead_us) / pl.col("length_us")).diff().over("process").abs() / math.sqrt(2)


def _why_nobody(leads: pl.DataFrame) -> str:
    """Finding nobody clears the ranks only if a slow one would have shown."""
    # Not the median: lost records leave most windows exact, and a few far off.
    noise = leads.select(_jitter("lead_us").pow(2).mean().sqrt()).item() or 0.0
    if MIN_Z * noise / math.sqrt(leads["window"].n_unique()) > 2 * MIN_SHARE:
        return _BLURRED
    together = _suspects(leads.with_columns(lead_us="in_any_group_us"))
    return _WHOLE_GROUP if len(together) > 1 else _NOBODY


def _suspects(leads: pl.DataFrame) -> list[_Suspect]:
    leads = leads.with_columns(share=pl.col("lead_us") / pl.col("length_us"))
    share = pl.col("share")
    noise = max(_MAD_TO_SIGMA * (leads.select(_jitter("lead_us").median()).item() or 0.0), 1e-6)
    levels = leads.group_by("process").agg(share.median())
    least_share = MIN_SHARE
    if len(levels) >= _MIN_RANKS_FOR_SPREAD:
        # Where half the ranks are slow, as one host of two, only the fast ones show the spread.
        of_all = _MAD_TO_SIGMA * (share - share.median()).abs().median()
        of_the_fast = 3 * (share.quantile(0.4) - share.min())
        spread = levels.select(pl.min_horizontal(of_all, of_the_fast)).item()
        least_share = max(MIN_SHARE, _MIN_SPREADS * spread)

    suspects = []
    possible = leads.filter((share >= least_share).sum().over("process") >= MIN_WINDOWS)
    for (process,), own in possible.group_by("process", maintain_order=True):
        first, last = _best_stretch(own["share"].to_list(), least_share / 2)
        stretch = own[first:last]
        level, typical, late = stretch.select(
            level=pl.col("lead_us").sum() / pl.col("length_us").sum(),
            typical=share.median(),
            late=(share >= least_share).sum(),
        ).row(0)
        z = min(level, typical) * math.sqrt(len(stretch)) / noise
        if late >= MIN_WINDOWS and min(level, typical) >= least_share and z >= MIN_Z / 2:
            suspects.append(_Suspect(process, stretch, level, z))
    if not suspects:
        return []
    suspected = pl.concat(suspect.windows for suspect in suspects)
    others = leads.join(suspected, on=("process", "window"), how="anti")
    return [suspect for suspect in suspects if not _could_be_luck(suspect, others, leads)]


def _could_be_luck(suspect: _Suspect, others: pl.DataFrame, leads: pl.DataFrame) -> bool:
    """Where pauses or long batches fall on ranks at random, some rank has a run of them."""
    shares = suspect.windows["share"]
    bar = shares.sort()[len(shares) // 2] / 2
    chance = (float((others["share"] >= bar).sum()) + 1) / (len(others) + 2)
    held, late = len(shares), int((shares >= bar).sum())
    tail = sum(
        math.comb(held, n) * chance**n * (1 - chance) ** (held - n) for n in range(late, held + 1)
    )
    tries = leads["process"].n_unique() * (leads["window"].n_unique() - held + 1)
    # Lost records make the size of a lead noisy, and then its constancy must do the proving.
    return tail * tries > (_MAX_LUCK if suspect.z >= MIN_Z else _MAX_LUCK_WHEN_NOISY)


def _best_stretch(shares: Sequence[float], allowance: float) -> tuple[int, int]:
    """The run of windows whose shares, less the allowance, have the largest sum."""
    best, best_sum = (0, 1), -math.inf
    first, total = 0, 0.0
    for at, share in enumerate(shares):
        if total <= 0:
            first, total = at, 0.0
        total += share - allowance
        if total > best_sum:
            best, best_sum = (first, at + 1), total
    return best


def _could_be_one_pipeline(
    suspects: list[_Suspect], peers: pl.DataFrame, records: pl.DataFrame
) -> bool:
    """Unrecorded waiting looks like work, and makes a slow rank's neighbours look slow too."""
    if records["is_p2p"].any():
        return False
    island = linked_comms(peers)
    theirs = peers.filter(pl.col("process").is_in([suspect.process for suspect in suspects]))
    return len({island[comm] for comm in theirs["comm"]}) > 1


def _less_overlap(suspect: _Suspect, regular: pl.DataFrame) -> _Suspect:
    lost_share = lost_share_of_waits(regular, suspect.process, suspect.windows)
    waits = suspect.windows.with_columns(pl.col("delay_us") * lost_share)
    return suspect._replace(windows=waits)


def _priced(suspects: list[_Suspect], launch: Launch, peers: pl.DataFrame, gpus: int) -> SlowRanks:
    """The job waits only for the slowest, so suspects share that one delay in each window."""
    delay_us = pl.col("delay_us").clip(0)
    charges = pl.concat(suspect.windows for suspect in suspects).with_columns(
        charge_us=(delay_us * (delay_us.max() / delay_us.sum()).over("window")).fill_nan(0)
    )
    result = SlowRanks()
    ranks = launch.global_ranks()
    for suspect in sorted(suspects, key=lambda suspect: (-suspect.share, suspect.process)):
        own = charges.filter(pl.col("process") == suspect.process)
        charge_us = round(own["charge_us"].sum())
        groups = len(peers.filter(pl.col("process") == suspect.process))
        finding = _finding(suspect, ranks.get(suspect.process), groups, bool(launch.span_us))
        finding.cost_gpu_hours = charge_us * gpus / US_PER_S / S_PER_HOUR
        if launch.span_us:
            finding.start_us, finding.end_us = own["start_us"][0], own["end_us"][-1]
            result.delays.append(Delay(own["start_us"][0], own["end_us"][-1], charge_us))
        result.findings.append(finding)
    return result


def _finding(suspect: _Suspect, rank: int | None, groups: int, is_timed: bool) -> Finding:
    host = suspect.process.rpartition(" pid ")[0]
    who = f"The process {suspect.process}" if rank is None else f"Rank {rank} on {host}"
    late = int((suspect.windows["share"] >= MIN_SHARE).sum())
    delay_s = float(suspect.windows["delay_us"].sum()) / US_PER_S
    share = delay_s * US_PER_S / float(suspect.windows["length_us"].sum())
    extent = f"{share:.0%} of the time" if is_timed else f"{delay_s:,.1f} s in all"
    evidence = [
        f"{suspect.process} spent the least time in communication, as a slow rank does, and held "
        f"its peers back by {delay_s:,.1f} s.",
        f"It is behind its peers in each of its {groups} group(s), in {late} of "
        f"{len(suspect.windows)} windows of time.",
    ]
    if rank is None:
        evidence.append("No traced communicator spans the job, so its global rank is unknown.")
    return Finding(
        kind="slow_rank",
        summary=f"{who} is slow, and the others wait for it {extent}.",
        action=f"Check the clocks, temperature and other processes on {host}, and restart without "
        f"it: sbatch {shlex.quote(f'--exclude={host}')}",
        confidence=DIRECT if suspect.z >= 2 * MIN_Z else INDIRECT,
        ranks=[] if rank is None else [rank],
        hosts=[host],
        evidence=evidence,
    )
