"""GPU counters under dcgm-exporter's names. The levels are typical of an H100, not measured."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import polars as pl

from flopledger.simulator.arrays import Floats, Ints, generator
from flopledger.simulator.cluster import Cluster
from flopledger.simulator.job import KERNEL_EFFICIENCY
from flopledger.simulator.run import Attempt
from flopledger.simulator.scheduler import Scheduler

LABELS = ("gpu", "UUID", "pci_bus_id", "modelName", "Hostname")
FIELDS = (
    "DCGM_FI_DEV_GPU_UTIL",
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE",
    "DCGM_FI_DEV_POWER_USAGE",
    "DCGM_FI_DEV_SM_CLOCK",
    "DCGM_FI_DEV_GPU_TEMP",
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS",
    "DCGM_FI_DEV_XID_ERRORS",
)
_UTIL, _TENSOR, _POWER, _CLOCK, _TEMPERATURE, _REASONS, _XID = range(len(FIELDS))
# Power and clock are shares of the GPU's limits. A rank that waits in NCCL reads as fully busy.
_FREE = (0, 0, 0.10, 0.174, 29, 1, 0)
_HELD = (0, 0, 0.17, 1, 34, 0, 0)
_WAITING = (100, 0, 0.20, 1, 38, 0, 0)
_TRAINING = (100, 0, 0.91, 0.924, 63, 0, 0)
_THERMAL_SLOWDOWN, _HOT_C = 0x20, 87
_DECIMALS = (0, 4, 1, 0, 0, 0, 0)


def samples(
    scheduler: Scheduler, attempts: Sequence[Attempt], hosts: Ints, times_s: Floats
) -> pl.DataFrame:
    """A row for each GPU of each scrape: of `hosts[i]` at `times_s[i]`, unless it is down."""
    cluster, hardware = scheduler.cluster, scheduler.cluster.hardware
    up = np.ones(len(hosts), bool)
    for outage in scheduler.outages:
        up &= (hosts != outage.host) | (times_s < outage.start_s) | (times_s >= outage.end_s)
    per_host = hardware.gpus_per_host
    gpus = (hosts[up, None] * per_host + np.arange(per_host)).ravel()
    times_s = np.repeat(times_s[up], per_host)
    values = np.tile(np.array(_FREE, float), (len(gpus), 1))
    for attempt in attempts:
        rank_of = np.full(cluster.gpus, -1)
        rank_of[attempt.launch.seats.gpus] = np.arange(attempt.launch.job.layout.ranks)
        ranks = rank_of[gpus]
        own = np.flatnonzero(
            (ranks >= 0) & (times_s >= attempt.start_s) & (times_s < attempt.end_s)
        )
        values[own] = _levels(attempt, ranks[own], times_s[own])
    # A hash, so that a reading does not depend on which others are asked for with it.
    wobble = _wobbles()[(gpus * 7919 + times_s.astype(np.int64)) % len(_wobbles())]
    values[:, [_TENSOR, _POWER, _TEMPERATURE]] *= 1 + wobble[:, None] * (0.03, 0.02, 0.02)
    values[:, [_POWER, _CLOCK]] *= hardware.max_power_w, hardware.max_clock_mhz
    columns = {
        name: values[:, n].round(places) if places else values[:, n].round().astype(np.int64)
        for n, (name, places) in enumerate(zip(FIELDS, _DECIMALS, strict=True))
    }
    return pl.DataFrame({"timestamp": times_s} | _devices(cluster)[gpus].to_dict() | columns)


def page(scrape: pl.DataFrame) -> str:
    """As dcgm-exporter serves it."""

    def lines() -> Iterator[str]:
        for name in FIELDS:
            yield f"# TYPE {name} gauge\n"
            for row in scrape.iter_rows(named=True):
                labels = ",".join(f'{label}="{row[label]}"' for label in LABELS)
                yield f"{name}{{{labels}}} {row[name]}\n"

    return "".join(lines())


def _levels(attempt: Attempt, ranks: Ints, times_s: Floats) -> Floats:
    launch, job, failure = attempt.launch, attempt.launch.job, attempt.failure
    values = np.tile(np.array(_HELD, float), (len(ranks), 1))
    if len(launch.steps):
        at = np.minimum(np.searchsorted(attempt.step_ends_s, times_s), len(launch.steps) - 1)
        training = (times_s >= attempt.step_starts_s[at]) & (times_s < attempt.step_ends_s[at])
        values[training] = _TRAINING
        work_s = job.layout.microbatches * job.microbatch_size * job.sequence_s
        values[:, _TENSOR] = training * KERNEL_EFFICIENCY * work_s / launch.seconds()[at]
        for planted in launch.planted:
            if planted.fault.kind in ("slow_rank", "drift"):
                size = planted.fault.size_at(launch.steps[at], job.steps)
                hot = training & np.isin(ranks, planted.ranks) & (size > 0)
                values[hot, _CLOCK] /= 1 + size[hot]
                values[hot, _TENSOR] *= 1 + size[hot]
                values[hot, _TEMPERATURE], values[hot, _REASONS] = _HOT_C, _THERMAL_SLOWDOWN
    if failure:
        culprit, stopped = np.isin(ranks, failure.planted.ranks), times_s >= attempt.stopped_s
        if failure.hangs:
            values[stopped & ~culprit] = _WAITING
        values[stopped & culprit, _XID] = failure.xid or 0
    return values


@cache
def _wobbles() -> Floats:
    return generator("counters").normal(size=10_007)


@cache
def _devices(cluster: Cluster) -> pl.DataFrame:
    per_host = cluster.hardware.gpus_per_host
    rows = [
        (
            *(gpu % per_host, cluster.gpu_uuid(gpu), f"00000000:{cluster.pci_bus(gpu):02X}:00.0"),
            *(cluster.hardware.product, cluster.host_names[gpu // per_host]),
        )
        for gpu in range(cluster.gpus)
    ]
    return pl.DataFrame(rows, LABELS, orient="row")
