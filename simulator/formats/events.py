"""Rows of an event table: what a scheduler and an instrumented trainer say."""

from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl

from flopledger.simulator.formats.progress import logged_steps
from flopledger.simulator.models import SEQ_LEN
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Attempt, Run
from flopledger.simulator.scheduler import Scheduler

_TEXTS = (
    *("hosts", "gpu_model", "state", "reason", "allocation", "cluster", "provider", "user"),
    *("team", "model", "precision"),
)
SCHEMA = pl.Schema(
    {
        "job": pl.String(),
        "time": pl.Float64(),
        "event": pl.String(),
        **dict.fromkeys(("duration_s", "loss"), pl.Float64()),
        **dict.fromkeys(("step", "tokens", "gpus", "seq_len", "global_batch"), pl.Int64()),
        **dict.fromkeys(_TEXTS, pl.String()),
    }
)
_SHORTEST_WAIT_S = 0.001


def labels(run: Run) -> dict[str, Any]:
    """What a job's Slurm comment holds."""
    return {
        "team": run.job.team,
        "provider": run.cluster.provider,
        "model": run.job.model.name,
        "seq_len": SEQ_LEN,
        "global_batch": run.job.global_batch,
        "precision": "bf16",
    }


def of_scheduler(run: Run) -> pl.DataFrame:
    job, rows = run.job, []
    for attempt in run.attempts:
        common = labels(run) | {
            "job": str(job.job_id),
            "allocation": f"{job.job_id}@{attempt.submit_s:.0f}",
            "cluster": run.cluster.name,
            "user": job.user,
            "gpu_model": job.hardware.name,
        }
        held = {"gpus": job.layout.ranks, "hosts": run.cluster.host_list(attempt.hosts.tolist())}
        rows += [
            common | {"event": "submit", "time": attempt.submit_s},
            common | {"event": "start", "time": attempt.start_s, **held},
            common | {"event": "end", "time": attempt.end_s, "state": attempt.state},
        ]
    return frame_of(rows)


def of_nodes(scheduler: Scheduler) -> pl.DataFrame:
    cluster = scheduler.cluster
    where = {"cluster": cluster.name, "provider": cluster.provider}
    return frame_of(
        where
        | {"event": event, "time": time_s, "hosts": cluster.host_names[host], "reason": reason}
        for host, start_s, end_s, reason in scheduler.outages
        for event, time_s in (("node_down", start_s), ("node_up", end_s))
    )


def of_trainer(run: Run, recording: Recording) -> pl.DataFrame:
    """With `sender`, the host of the first rank."""
    frames = (
        pl.concat([frame_of([]), *_of_attempt(run, attempt, recording)], how="diagonal_relaxed")
        .with_columns(job=pl.lit(str(run.job.job_id)), cluster=pl.lit(run.cluster.name))
        .with_columns(sender=pl.lit(run.cluster.host_names[attempt.hosts[0]]))
        for attempt in run.attempts
    )
    return pl.concat(frames)


def frame_of(rows: Iterable[dict[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame(list(rows), SCHEMA)


def _of_attempt(run: Run, attempt: Attempt, recording: Recording) -> Iterator[pl.DataFrame]:
    yield frame_of(
        {"event": entry, "time": end_s, "duration_s": end_s - start_s, "step": step}
        for entry, start_s, end_s, step in attempt.phases
        if entry in ("restore", "checkpoint")
    )
    steps = logged_steps(run, attempt, recording)
    tokens = run.job.global_batch * SEQ_LEN
    yield steps.select(
        "step", "loss", event=pl.lit("step"), time="end_s", duration_s="mean_s", tokens=tokens
    )
    # Sparse rows report the waits since the row before as one.
    ends_s = pl.min_horizontal("end_s", pl.col("end_s") - pl.col("mean_s") + pl.col("data_wait_s"))
    yield steps.filter(pl.col("data_wait_s") > _SHORTEST_WAIT_S).select(
        event=pl.lit("data_wait"), time=ends_s, duration_s="data_wait_s"
    )
