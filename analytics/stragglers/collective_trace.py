"""From a launch's records to a trace: its layout, steps, work, transfers and replay."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np
import polars as pl

from flopledger.analytics.stragglers.enqueues import with_waits
from flopledger.analytics.stragglers.folding import Folded, fold
from flopledger.analytics.stragglers.layout import Layout, Role
from flopledger.analytics.stragglers.records import Records
from flopledger.analytics.stragglers.rhythm import MIN_STEPS
from flopledger.analytics.stragglers.robust import Ints, mean, median
from flopledger.analytics.stragglers.schedule import faithful_replay, summed_saving
from flopledger.analytics.stragglers.series import pacing_series, split_series
from flopledger.analytics.stragglers.timeline import Program, read_program
from flopledger.analytics.stragglers.trace import Trace
from flopledger.analytics.stragglers.transfers import Transfers, find_transfers
from flopledger.analytics.threads import each
from flopledger.core.frames import US_PER_S

_MAX_JITTER_SHARE = 0.02
_GROUP_ROLES = (Role.TENSOR, Role.CONTEXT, Role.EXPERT, Role.DATA)


class MistimedError(Exception):
    """The records were written in batches, so their times do not show the gaps between them."""


def with_kinds(records: Records, layout: Layout) -> pl.DataFrame:
    """Each process counts its sends and receives together, and each type of collective apart."""
    rows, comms = records.rows, layout.comms["comm"].to_numpy()
    kind_of = np.zeros(comms.max() + 1, np.int64)
    kind_of[comms] = layout.comms["kind"].to_numpy()
    return rows.with_columns(
        kind=kind_of[rows["comm"].to_numpy()],
        stage=layout.stage_of[rows["proc"].to_numpy()],
        counter=pl.when("is_p2p").then(pl.lit("p2p", rows["op"].dtype)).otherwise("op"),
    )


def collective_trace(records: Records, layout: Layout) -> Trace | None:
    """None where too few regular steps show."""
    zero_us = int(records.rows["end_us"].to_numpy().min())
    strays = records.strays.with_columns(pl.col("end_us") - zero_us)
    series = split_series(with_kinds(records, layout), layout, zero_us)
    pacing = pacing_series(series, layout)

    def folded_stage(stage: int) -> tuple[int, Folded | None]:
        members = np.flatnonzero(layout.stage_of == stage)
        return stage, fold(series.pop(stage), members, strays, pacing[stage], layout)

    stages = {
        stage: folded
        for stage, folded in each(folded_stage, sorted(pacing), len(records.rows))
        if folded and len(folded.steps) >= MIN_STEPS
    }
    series.clear()
    if not stages:
        return None
    if not records.has_durations:
        hosts = records.processes["host"].to_numpy()
        stages = {stage: with_waits(folded, layout, hosts) for stage, folded in stages.items()}
    for folded in stages.values():
        if records.has_exact_times:
            folded.jitter_s = 0.0
        if folded.jitter_s > _MAX_JITTER_SHARE * median(folded.end_s - folded.begin_s):
            raise MistimedError
    stages = _on_common_steps(stages)
    programs = {stage: read_program(folded, layout, stage) for stage, folded in stages.items()}
    first = next(iter(stages.values()))
    if len(first.steps) < MIN_STEPS:
        return None
    # Where few gaps can be measured, the ranks taken for like ones run different programs.
    if any(np.isnan(one.stage.work_s).all(axis=(0, 2)).mean() > 0.5 for one in programs.values()):
        return None
    transfers = find_transfers(stages, layout)
    _count_waits(stages, programs, transfers)
    step_s = first.end_s - first.begin_s
    own_stages = [program.stage for program in programs.values()]
    links = transfers.links if records.has_durations else []
    trace = Trace(
        processes=describe_processes(records, layout),
        stages=own_stages,
        links=links,
        steps=first.steps,
        step_s=step_s,
        end_us=zero_us + np.round(first.end_s * US_PER_S).astype(np.int64),
        saving=partial(summed_saving, own_stages, links),
        shows_pipeline=layout.has_sends and len(stages) == layout.stages > 1,
        trusts_clocks=not records.has_durations,
        is_exact=False,
    )
    if records.has_durations and (
        replay := faithful_replay(programs, transfers, trace.world, step_s)
    ):
        trace.saving, trace.is_exact = replay.saving, True
    return trace


def _on_common_steps(stages: dict[int, Folded]) -> dict[int, Folded]:
    """Stages count steps from their own first record. They end a step at about the same time."""
    lead = max(stages.values(), key=lambda folded: len(folded.steps))
    step_s = float(median(lead.end_s - lead.begin_s))
    for stage, folded in stages.items():
        nearest = np.searchsorted(lead.end_s, folded.end_s - step_s / 2).clip(
            0, len(lead.steps) - 1
        )
        shifts, votes = np.unique(lead.steps[nearest] - folded.steps, return_counts=True)
        shift, by_last = shifts[votes.argmax()], lead.steps[-1] - folded.steps[-1]
        # Further apart than that, it is the clocks that differ.
        is_near = abs(shift - by_last) <= 2 and votes.max() > len(nearest) / 2
        stages[stage] = replace(folded, steps=folded.steps + (shift if is_near else by_last))
    common: Ints = reduce(np.intersect1d, (folded.steps for folded in stages.values()))
    return {s: f.of_steps(np.searchsorted(f.steps, common)) for s, f in stages.items()}


def _count_waits(
    stages: dict[int, Folded], programs: dict[int, Program], transfers: Transfers
) -> None:
    waits_s = {stage: folded.duration_s.copy() for stage, folded in stages.items()}
    for party in transfers.parties:
        offset = 0
        for stage, slots in party.slots.items():
            own = party.groups.of[offset : offset + len(stages[stage].members)]
            waits_s[stage][:, slots] -= party.transfer_s.take(own, axis=-1)
            offset += len(own)
            if party.link is not None:
                transfers.links[party.link].exposed_share = (
                    1 - programs[stage].is_hidden[slots].mean()
                )
    for stage, program in programs.items():
        wait_s = waits_s[stage][:, [kernel[0] for kernel in program.kernels]].clip(0)
        wait_s = np.where(np.isnan(wait_s), mean(wait_s, axis=0), wait_s)
        program.stage.wait_s = np.nansum(wait_s, axis=1)


def describe_processes(records: Records, layout: Layout) -> pl.DataFrame:
    """Each process with its stage, replica and groups, all counted from 0."""
    count = len(records.processes)
    columns = {f"{role}_group": np.full(count, -1) for role in _GROUP_ROLES}
    columns["replica"] = np.full(count, -1)
    for stage in range(layout.stages):
        own = layout.stage_of == stage
        for role in _GROUP_ROLES:
            for kind in layout.kinds_of(stage, role)[:1]:
                columns[f"{role}_group"][own] = layout.column(kind)[own]
                if role == Role.DATA:
                    columns["replica"][own] = layout.column(kind, "comm_rank")[own]
    known = pl.DataFrame(columns).select(pl.when(pl.all() >= 0).then(pl.all()))
    by_first_member = (
        pl.when(pl.col(name).is_not_null())
        .then(pl.col("proc").min().over(name).rank("dense") - 1)
        .alias(name)
        for name in known.columns[:-1]
    )
    # A data group can span the context ranks of each replica as well.
    replica = pl.col("replica").min().over(pl.coalesce("context_group", -1 - pl.col("proc")))
    return (
        records.processes.with_columns(known, stage=layout.stage_of, proc=np.arange(count))
        .with_columns(*by_first_member, replica=replica.rank("dense") - 1)
        .drop("proc")
    )
