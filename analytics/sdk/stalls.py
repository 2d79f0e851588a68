"""Name the rank behind a stall, from what each rank said as it made no progress."""

import json

import polars as pl

from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK, Finding, name_ranks
from flopledger.analytics.sdk.launches import SdkLaunch
from flopledger.analytics.traces.dump_hangs import find_hang
from flopledger.analytics.traces.dump_sets import told_apart
from flopledger.core.facts import RECORDER_ENTRIES, RECORDER_GROUPS
from flopledger.core.frames import US_PER_S, with_epoch_us
from flopledger.core.places import Places
from flopledger.core.remedies import describe
from flopledger.core.sdk import PHASES

_USUAL_TIMEOUT_S = 600  # PyTorch's for NCCL
_IDLE_PERIOD_S = 4
_MAX_STACKS = 3


def find_stall(launch: SdkLaunch, places: Places, *, has_failed: bool) -> Finding | None:
    """A rank that got going again has taken its report back, so what is left still stands."""
    ranks = launch.ranks
    stalled = ranks.filter(pl.col("stalled_us").is_not_null(), pl.col("state") != "COMPLETED")
    if stalled.is_empty():
        return None
    since_us = stalled["stalled_us"].sort()[0]
    others = ranks.join(stalled, on="process", how="anti").filter(pl.col("state") != "COMPLETED")
    # A frozen process was last heard as the rest came to a stop.
    grace_us = (2 * pl.col("period_s").clip(_IDLE_PERIOD_S)) * US_PER_S
    is_silent = pl.col("time_us") + grace_us < launch.last_heard_us
    silent, active = others.filter(is_silent), others.filter(~is_silent)
    if not has_failed and len(active) > len(stalled):
        return None
    # A save, an evaluation or a first compilation is rightly slow. It is a hang only once it keeps
    # other ranks in a collective for so long that they are about to time out.
    is_slow_by_nature = pl.col("doing").is_in(PHASES) | (pl.col("steps") == 0)
    is_pause = pl.concat([stalled, active]).select(is_slow_by_nature.any()).item()
    timeout_s = stalled.select(pl.col("timeout_s").min()).item() or _USUAL_TIMEOUT_S
    if is_pause and launch.last_heard_us - since_us < timeout_s / 2 * US_PER_S:
        return None
    finding = _by_collectives(stalled) or _by_silence(silent, stalled)
    # Outside every step, the trainer may simply be doing something else.
    if not finding and not is_pause and stalled["doing"].ne("").any():
        finding = _by_stacks(stalled)
    if not finding or (len(active) and not has_failed and not finding.ranks):
        return None  # the reports of the active are on the way, or they are at work
    finding.start_us, finding.end_us = since_us, launch.last_heard_us
    _add_places_and_stacks(finding, launch, stalled, places)
    return finding


def _by_collectives(stalled: pl.DataFrame) -> Finding | None:
    groups, entries = [], []
    for process, rank, text in stalled.select("process", "rank", "pending").iter_rows():
        dump = json.loads(text or "{}")
        own = {"stream": process, "rank": rank}
        unknown = [{"group": "", "description": "", "members": []}]
        groups += [group | own for group in dump.get("groups") or unknown]
        entries += [entry | own for entry in dump.get("entries", ())]
    if not entries:
        return None
    # Only a few of a large group list its members.
    groups.sort(key=lambda group: -len(group["members"]))
    dumps = told_apart(
        with_epoch_us(RECORDER_GROUPS.from_rows(groups)),
        with_epoch_us(RECORDER_ENTRIES.from_rows(entries)),
    )
    finding = find_hang(*dumps)
    # A rank with no report may only be late with it, which `_by_silence` can tell.
    return finding if finding and set(finding.ranks) & set(stalled["rank"]) else None


def _by_silence(silent: pl.DataFrame, stalled: pl.DataFrame) -> Finding | None:
    if not 0 < len(silent) <= len(stalled):
        return None
    ranks = silent["rank"].to_list()
    return Finding(
        kind="hang",
        summary=f"The job hung: {name_ranks(ranks)} fell silent, and the others wait.",
        action="If the process is still there, `py-spy dump` shows where; if not, read its host's "
        "kernel log.",
        confidence=INDIRECT,
        ranks=ranks,
        evidence=["It stopped reporting: it is dead, stopped, or stuck holding the interpreter."],
    )


def _by_stacks(stalled: pl.DataFrame) -> Finding:
    """With no collective to go by, the few that stand elsewhere than the rest."""
    places = stalled.with_columns(where=pl.col("stack").str.split("\n").list.last())
    sizes = places.with_columns(alike=pl.len().over("where"))
    odd = sizes.filter(2 * pl.col("alike") < pl.len(), 2 * pl.col("alike").max() > pl.len())
    if len(stalled) == 1 or len(odd):
        ranks = (odd if len(odd) else stalled)["rank"].to_list()
        return Finding(
            kind="hang",
            summary=f"The job hung: {name_ranks(ranks)} stopped.",
            action=f"Read the stack of {name_ranks(ranks)} in the evidence.",
            confidence=INDIRECT if len(odd) else DIRECT,
            ranks=ranks,
            evidence=["All the other ranks stand together at another line."] * bool(len(odd)),
        )
    return Finding(
        kind="hang",
        summary="The job hung, but neither its collectives nor its stacks single out a rank.",
        action="Compare the stacks in the view trainer_ranks, and check the network and storage.",
        confidence=WEAK,
    )


def _add_places_and_stacks(
    finding: Finding, launch: SdkLaunch, stalled: pl.DataFrame, places: Places
) -> None:
    blamed = launch.ranks.filter(pl.col("rank").is_in(finding.ranks))
    located = {host: places.locate(host, finding.start_us) for host in set(blamed["host"])}
    finding.hosts = sorted({place.host for place in located.values()})
    finding.gpus = [uuid for uuid in blamed["gpu_uuid"] if uuid]
    stacks = blamed.filter(pl.col("stack") != "")
    if len(stacks):
        finding.action = (
            f"Read the stack of {name_ranks(stacks['rank'].to_list())} in the evidence. If it ends "
            "in a call to the GPU, read the host's kernel log (dmesg | grep -i xid)."
        )
    shown = stacks.head(_MAX_STACKS) if finding.ranks else stalled.head(1)
    for rank, host, pid, steps, stack in shown.select(
        "rank", "host", "pid", "steps", "stack"
    ).rows():
        where = describe(places.locate(host, finding.start_us))
        finding.evidence.append(
            f"Rank {rank} (pid {pid} on {where}) stands here after {steps:,} steps, "
            f"innermost call last:\n{stack}"
        )
