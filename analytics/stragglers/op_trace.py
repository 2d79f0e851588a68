"""From a trace that times compute as well as communication to work, transfers and a replay."""

from collections import defaultdict
from graphlib import CycleError

import numpy as np
import polars as pl

from flopledger.analytics.buckets import Buckets, changes, coded, order_by
from flopledger.analytics.stragglers.layout import Role
from flopledger.analytics.stragglers.op_graph import GATHER, SCATTER, Op, predecessors, rendezvous
from flopledger.analytics.stragglers.replay import Graph, Meeting, Node
from flopledger.analytics.stragglers.robust import Floats, Groups, Ints, filled, median, ratio
from flopledger.analytics.stragglers.trace import Link, Stage, Trace, World
from flopledger.core.frames import US_PER_S

_WORK = ("forward-compute", "backward-compute", "optimizer", "gc")
_MAX_ERROR = 0.05
_MAX_SPARSENESS = 4


class UnusableTraceError(Exception):
    """Its message says why, as a sentence."""


class _Replay:
    """Arrays are by operation, step and replica."""

    def __init__(self, ops: list[Op], duration_s: Floats, stages: int) -> None:
        self.ops, self.duration_s = ops, duration_s
        _, steps, replicas = duration_s.shape
        self.work = [
            [at for at, op in enumerate(ops) if op.stage == stage and op.name in _WORK]
            for stage in range(stages)
        ]
        self.own_s = filled(duration_s, median(duration_s, axis=1)[:, None], 0).astype(np.float32)
        self.transfers: dict[tuple[int, str], list[tuple[int, ...]]] = defaultdict(list)
        meetings, shapes = [], {}
        for met, joins_replicas in rendezvous(ops, stages):
            if (shape := (len(met), joins_replicas)) not in shapes:
                labels = np.arange(replicas) * (not joins_replicas)
                shapes[shape] = Groups(np.tile(labels, len(met)))
            meetings.append(Meeting(met, shapes[shape]))
            # The last to arrive does not wait, so no shared clock is needed to find the transfer.
            least_s = self.own_s[list(met)].min(axis=0)
            self.own_s[list(met)] = (
                least_s.min(axis=1, keepdims=True) if joins_replicas else least_s
            )
            met = tuple(sorted(met, key=lambda at: not ops[at].name.endswith("-send")))
            first = ops[met[0]]
            if first.name in (GATHER, SCATTER) or (len(met) == 2 and first.name.endswith("-send")):
                self.transfers[first.stage, first.name].append(met)
        after = predecessors(ops, stages)
        nodes = [Node(op.stage, tuple(own)) for op, own in zip(ops, after, strict=True)]
        self._graph = Graph(nodes, meetings)
        self._begin_s = [np.zeros((steps, replicas), np.float32)] * stages
        self._known: list[tuple[World, Floats]] = []

    def step_s(self, world: World) -> Floats:
        for known, step_s in self._known:
            if known is world:
                return step_s
        own_s = list(self.own_s)
        for slots, work_s in zip(self.work, world.work_s, strict=True):
            for slot, at in enumerate(slots):
                own_s[at] = work_s[:, slot]
        for meetings, factor in zip(self.transfers.values(), world.link_factors, strict=True):
            for at in (at for met in meetings for at in met) if np.ndim(factor) else ():
                own_s[at] = own_s[at] * factor
        step_s = self._graph.step_s(None, own_s, self._begin_s)
        self._known = [*self._known[-2:], (world, step_s)]
        return step_s

    def saving(self, before: World, after: World) -> Floats:
        return self.step_s(before) - self.step_s(after)

    def ideal_step_s(self) -> float:
        """Compute at its mean, as if dealt out evenly; transfers at their median."""
        names = np.array([op.name for op in self.ops])
        ideal_s = {
            name: (np.mean if name in _WORK else np.median)(self.own_s[names == name].astype(float))
            for name in set(names)
        }
        replicas = self.own_s.shape[2]
        own_s = [np.full((1, replicas), ideal_s[name]) for name in names]
        return float(self._graph.step_s(None, own_s, [s[:1] for s in self._begin_s])[0])


def op_trace(rows: pl.DataFrame) -> Trace:
    """`rows` are one file's PIPELINE_OPS."""
    by_stage, by_replica, by_step, by_rank = (
        Buckets(rows[name].to_numpy()) for name in ("stage", "replica", "step", "rank")
    )
    stages, replicas = len(by_stage), len(by_replica)
    firsts = Buckets(by_stage.of, by_replica.of, by_rank.of).firsts
    workers = rows.select("rank", "stage", "replica")[firsts]
    if len(workers) < stages * replicas:
        raise UnusableTraceError(
            f"The trace holds {len(workers):,} of the {stages * replicas:,} pairs of stage and "
            "replica, and cannot be replayed without the rest."
        )
    ops, duration_s = _arranged(rows, by_stage, by_step, by_replica)
    try:
        replay = _Replay(ops, duration_s, stages)
    except CycleError:
        raise UnusableTraceError(
            "The trace's operations fit no known pipeline schedule, so it cannot be replayed."
        ) from None
    if not all(replay.work):
        raise UnusableTraceError(
            "The trace times no compute in some stage, so it cannot be judged."
        )
    members = np.arange(stages * replicas).reshape(stages, replicas)
    took_s = _step_s(rows, by_step, by_rank)
    trace = Trace(
        workers.with_columns(
            process=pl.format("rank {}", "rank"),
            host=pl.lit(""),
            pid="rank",
            gpu_index=pl.lit(None, pl.Int64),
            is_seat_assumed=False,
            data_group="stage",
        ),
        [_stage(replay, members[stage], stage, took_s) for stage in range(stages)],
        [_link(replay, key, members) for key in replay.transfers],
        rows["step"].to_numpy()[by_step.firsts],
        took_s,
        None,
        replay.saving,
        shows_pipeline=stages > 1,
    )
    replayed_s = replay.step_s(trace.world)
    trace.ideal_slowdown = float(ratio(replayed_s.mean(dtype=float), replay.ideal_step_s()))
    if not trace.ideal_slowdown > 0:
        raise UnusableTraceError("The trace's operations take no time, so it cannot be judged.")
    if (error := abs(replayed_s.sum() / took_s.sum() - 1)) > _MAX_ERROR:
        trace.is_exact = False
        trace.notes.append(
            f"The replay is {error:.0%} off the real step times: some time goes between the "
            "traced operations, and the prices leave it out."
        )
    if (share := (rows["world_size"][0] or 0) // len(workers)) > 1:
        trace.notes.append(
            f"One rank in {share} is traced, and stands for its group: a fault on it can "
            f"be in any of those {share} GPUs."
        )
    return trace


def _arranged(
    rows: pl.DataFrame, stages: Buckets, steps: Buckets, replicas: Buckets
) -> tuple[list[Op], Floats]:
    """The operations that most steps have, in the order of one whole step of each stage."""
    op, seq = coded(rows["op"]).codes, rows["seq"].to_numpy()
    alike, cells = Buckets(stages.of, op, seq), len(steps) * len(replicas)
    is_usual = alike.sizes * 2 > cells
    if is_usual.sum() * _MAX_SPARSENESS * cells < len(rows):
        raise UnusableTraceError("The trace's steps differ too much in their operations to replay.")
    is_kept, cell = is_usual[alike.of], steps.of * len(replicas) + replicas.of
    turns = Buckets(stages.of, cell)
    # Of each stage, the first of the steps and replicas that have the most.
    stage_of = stages.of[turns.firsts]
    ranked = order_by(stage_of, -turns.total(is_kept))
    is_fullest = np.zeros(len(turns), bool)
    is_fullest[ranked[changes(stage_of[ranked])]] = True
    at = np.flatnonzero(is_kept & is_fullest[turns.of])
    at = at[order_by(stages.of[at], rows["start_us"].to_numpy()[at], seq[at], op[at])]
    program = rows[at].with_columns(stage=stages.of[at])
    program = program.select("stage", "op", "seq", chunk=pl.coalesce("chunk", "stage"))
    # The last row takes whatever is not in the program.
    place = np.full(len(alike), len(at))
    place[alike.of[at]] = np.arange(len(at))
    duration_s = np.full((len(at) + 1, len(steps), len(replicas)), np.nan, np.float32)
    duration_s.ravel()[place[alike.of] * cells + cell] = rows["duration_us"].to_numpy() / US_PER_S
    return [Op(*row) for row in program.iter_rows()], duration_s[:-1]


def _step_s(rows: pl.DataFrame, steps: Buckets, ranks: Buckets) -> Floats:
    """By each rank's own clock."""
    own, start_us = Buckets(steps.of, ranks.of), rows["start_us"].to_numpy()
    took_us = own.highest(start_us + rows["duration_us"].to_numpy()) - own.lowest(start_us)
    took = pl.DataFrame({"step": steps.of[own.firsts], "took_us": took_us})
    by_step = took.group_by("step").agg(pl.col("took_us").median()).sort("step")
    return np.asarray(np.maximum(by_step["took_us"].to_numpy(), 1) / US_PER_S)


def _stage(replay: _Replay, members: Ints, stage: int, step_s: Floats) -> Stage:
    slots = replay.work[stage]
    work_s = np.ascontiguousarray(np.moveaxis(replay.duration_s[slots], 0, 1))
    wait_s = np.maximum(step_s[:, None] - np.nansum(work_s, axis=1), 0)
    nowhere = np.zeros(len(slots), bool)
    replicas = [Groups(np.zeros(len(members), int))] if len(members) > 1 else []
    updates = np.array([not replay.ops[at].name.endswith("compute") for at in slots])
    return Stage(
        members,
        work_s,
        wait_s,
        loads_data=nowhere,
        holds_experts=nowhere,
        updates=updates,
        replicas=replicas,
    )


def _link(replay: _Replay, key: tuple[int, str], members: Ints) -> Link:
    (stage, name), meetings = key, replay.transfers[key]
    own_s = replay.own_s[[met[0] for met in meetings]]
    if name in (GATHER, SCATTER):
        role, groups, transfer_s = Role.DATA, [members[stage]], own_s.sum(axis=0)[:, :1]
    else:
        ends = [replay.ops[at].stage for at in meetings[0]]
        role, groups = Role.PIPELINE, list(members[ends].T)
        transfer_s = np.median(own_s, axis=0) * len(meetings)
    is_whole = np.ones(len(groups), bool)
    return Link(role, name, stage, groups, transfer_s, transfer_s * 0, len(meetings), is_whole)
