"""Run the detectors over a trace, each on the job as it would be without the causes before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from flopledger.analytics.findings import INDIRECT
from flopledger.analytics.spans import Span
from flopledger.analytics.stragglers import imbalance
from flopledger.analytics.stragglers.causes import Cause, Verdict
from flopledger.analytics.stragglers.collective_trace import MistimedError, collective_trace
from flopledger.analytics.stragglers.launches import Launch
from flopledger.analytics.stragglers.layout import Layout, infer_layout
from flopledger.analytics.stragglers.links import find_slow_links
from flopledger.analytics.stragglers.op_trace import UnusableTraceError, op_trace
from flopledger.analytics.stragglers.records import Records, number_records
from flopledger.analytics.stragglers.rhythm import MIN_STEPS
from flopledger.analytics.stragglers.slow_rank import SLOW_ADVICE, find_slow_ranks
from flopledger.analytics.stragglers.spikes import find_spikes
from flopledger.analytics.stragglers.trace import Trace, World
from flopledger.analytics.stragglers.untimed import find_laggards, may_overlap
from flopledger.core.frames import US_PER_S
from flopledger.core.places import NO_PLACES, Places

_TOO_FEW = (
    "The traces are too few, or from too few ranks, to judge whether a rank is slow. That takes "
    "five like steps in a row from each rank."
)
_UNTIMED = "The NCCL records single out no slow rank, but without their times they can miss one."
_BATCHED = (
    "The NCCL records were written in batches, so only a persistently slow rank can be found. "
    "Set NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS=500, or NCCL_INSPECTOR_DUMP_VERBOSE=1."
)
_OVERLAP = (
    "Transfers run beside compute, as in DDP and FSDP, so part of each rank's work is hidden and "
    "prices are estimates. A PyTorch profiler trace of a few steps shows the compute itself."
)
_HIDDEN_PIPELINE = (
    "The pipeline's sends and receives are not recorded, so stages cannot be compared and prices "
    "are estimates. The Inspector records them from NCCL 2.30."
)
_INEXACT = "A replay of the traces does not give the real step times, so prices are estimates."
_ENQUEUES = (
    "These records have only the time of each call. They show a rank whose process is late, "
    "if the hosts' clocks agree, and can miss a slow GPU: set TORCH_NCCL_ENABLE_TIMING=1."
)
_GRAPHS = (
    "Few collectives are recorded for so long a trace. Those replayed from a CUDA graph leave no "
    "record: run some steps without graphs, or take a PyTorch profiler trace."
)
_MIXED = (
    "Each process drives several GPUs, and the Inspector's records do not say which one ran an "
    "operation, so no rank can be judged. Run one process for each GPU."
)
_SPARSE_S = 60


@dataclass
class Attribution:
    processes: pl.DataFrame
    trace: Trace | None = None
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    span_us: Span | None = None


def attribute_launch(
    launch: Launch, places: Places = NO_PLACES, pauses_us: Sequence[Span] = ()
) -> Attribution:
    """`pauses_us` are the checkpoints and evaluations that other inputs tell of."""
    records = number_records(launch)
    records.processes = _with_seats(records.processes, places, launch.span_us)
    found = Attribution(records.processes, span_us=launch.span_us)
    marked_steps = launch.collectives["step"].drop_nulls().n_unique()
    if records.rows.is_empty() or len(records.processes) < 2 or 0 < marked_steps < MIN_STEPS:
        found.notes = [_TOO_FEW]
        return found
    if launch.mixes_gpus:
        found.notes = [_MIXED]
        return found
    layout = infer_layout(records.rows, len(records.processes))
    if not launch.span_us:
        return _from_durations(found, records, layout)
    try:
        trace = collective_trace(records, layout)
    except MistimedError:
        found.notes = [_BATCHED]
        return _from_durations(found, records, layout)
    if trace is None:
        span_s = (launch.span_us[1] - launch.span_us[0]) / US_PER_S
        is_sparse = span_s > _SPARSE_S * len(records.rows) / len(records.processes)
        found.notes = [_TOO_FEW, *[_GRAPHS] * is_sparse]
        return found
    trace.records_all = launch.is_by_rank or bool(launch.collectives["is_p2p"].any())
    found = attribute(trace, places, pauses_us)
    found.span_us = launch.span_us
    if trace.trusts_clocks:
        found.notes.append(_ENQUEUES)
    elif layout.hides_pipeline:
        found.notes.append(_HIDDEN_PIPELINE)
    elif any(stage.overlaps or stage.hides_waits for stage in trace.stages):
        found.notes.append(_OVERLAP)
    elif not trace.is_exact and found.causes:
        found.notes.append(_INEXACT)
    return found


def _with_seats(processes: pl.DataFrame, places: Places, span_us: Span | None) -> pl.DataFrame:
    """The Inspector names no GPU, but launchers give a host's GPUs to its ranks in order."""
    at_us = span_us[1] if span_us else None
    counts = processes.filter(pl.col("host") != "").group_by("host").agg(pl.col("rank").count())
    full = [host for host, ranks in counts.rows() if 0 < ranks == len(places.gpus_of(host, at_us))]
    is_assumed = pl.col("gpu_index").is_null() & pl.col("host").is_in(full)
    seat = pl.int_range(pl.len()).over("host")
    return processes.with_columns(
        gpu_index=pl.when(is_assumed).then(seat).otherwise("gpu_index"), is_seat_assumed=is_assumed
    )


def attribute_ops(rows: pl.DataFrame) -> Attribution:
    """`rows` are one file's PIPELINE_OPS."""
    try:
        trace = op_trace(rows)
    except UnusableTraceError as error:
        return Attribution(pl.DataFrame(schema={"host": pl.String}), notes=[str(error)])
    return attribute(trace)


def attribute(
    trace: Trace, places: Places = NO_PLACES, pauses_us: Sequence[Span] = ()
) -> Attribution:
    is_explained = np.zeros(len(trace.steps), bool)
    at_us = None
    if trace.end_us is not None:
        at_us = int(trace.end_us[0])
        for start_us, end_us in pauses_us:
            is_explained |= (trace.end_us > start_us) & (trace.starts_us < end_us)
    hosts = trace.processes["host"].to_list()
    located = {host: places.locate(host, at_us) for host in set(hosts)}
    domains = np.array([located[h].nvlink_domain or located[h].host for h in hosts], dtype=object)
    detectors: tuple[Callable[[Trace, World], Verdict], ...] = (
        find_slow_ranks,
        partial(find_slow_links, domains=domains),
        imbalance.find_expert_imbalance,
        partial(find_spikes, is_explained=is_explained),
        imbalance.find_sequence_imbalance,
        imbalance.find_stage_imbalance,
    )
    found, world = Attribution(trace.processes, trace, notes=list(trace.notes)), trace.world
    for detect in detectors:
        causes, world, notes = detect(trace, world)
        found.causes += causes
        found.notes += notes
    return found


def _from_durations(found: Attribution, records: Records, layout: Layout) -> Attribution:
    span_s = (found.span_us[1] - found.span_us[0]) / US_PER_S if found.span_us else None
    laggards = find_laggards(records, layout, span_s) if records.has_durations else []
    total_s = sum(laggard.delay_s for laggard in laggards)
    for laggard in laggards:
        # The job waits only for the slowest.
        delay_s = laggard.delay_s * max(one.delay_s for one in laggards) / total_s
        cause = Cause("slow_rank", INDIRECT, 0, 1, [laggard.proc], what="slow")
        if not may_overlap(records, layout):
            cause.delay_s = np.array([delay_s / laggard.share_of_run])
        cause.advice = SLOW_ADVICE
        cause.suspects_hardware = True
        cause.evidence = [
            f"It spent {laggard.delay_s:,.1f} s less in communication than like ranks, as a slow "
            "rank does. Where transfers overlap compute, the job lost less than that.",
            *["They may here, so it has no price."] * (cause.delay_s is None),
        ]
        found.causes.append(cause)
    found.notes += [] if laggards else [_UNTIMED]
    return found
