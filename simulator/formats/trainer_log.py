"""A job's standard output: Megatron's lines, and what PyTorch and Slurm add when it dies."""

from collections.abc import Iterator

import polars as pl

from flopledger.simulator.formats import flight_recorder
from flopledger.simulator.formats.lines import frame_of
from flopledger.simulator.formats.megatron_log import MegatronLog, stamp
from flopledger.simulator.formats.progress import logged_steps
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Attempt, Run

_WATCHDOG_OPS = {
    "AllReduce": "ALLREDUCE",
    "AllGather": "_ALLGATHER_BASE",
    "ReduceScatter": "_REDUCE_SCATTER_BASE",
}
_WATCHDOGS_HEARD = 8


def lines(run: Run, recording: Recording) -> pl.DataFrame:
    rows = []
    for attempt in run.attempts if run.job.steps else ():
        host = run.cluster.host_names[attempt.hosts[0]]
        path = f"slurm-{run.job.job_id}.{host}.out"
        log = MegatronLog(run.job.global_batch, run.job.steps)
        error_s = float(recording.clock_errors_s(run.cluster)[attempt.hosts[0]])
        for time_s in _write(log, run, attempt, recording, error_s):
            rows += [(path, host, time_s, text) for text in log.lines]
            log.lines.clear()
    return frame_of(rows)


def _write(
    log: MegatronLog, run: Run, attempt: Attempt, recording: Recording, error_s: float
) -> Iterator[float]:
    """Yields the time of the lines just added."""
    job, layout = run.job, run.job.layout
    phases = {phase.entry: phase for phase in attempt.phases}
    saves = {phase.step: phase for phase in attempt.phases if phase.entry == "checkpoint"}
    now_s = phases["startup"].end_s
    log.lines.append(f"A simulated job, {job.job_id}, attempt {attempt.launch.attempt}")
    log.launch(
        now_s + error_s,
        layout.ranks,
        **job.model.megatron_arguments,
        log_interval=recording.log_every,
        data_parallel_size=layout.data,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        pipeline_model_parallel_size=layout.pipeline,
        tensor_model_parallel_size=layout.tensor,
    )
    yield now_s
    if restore := phases.get("restore"):
        now_s = restore.end_s
        log.load(restore.step, now_s + error_s, restore.end_s - restore.start_s)
    log.mark("before the start of training step", now_s + error_s)
    yield now_s
    for step, end_s, mean_s, loss, _ in logged_steps(run, attempt, recording).iter_rows():
        log.step(step, end_s + error_s, mean_s, loss)
        yield end_s
        if save := saves.get(step):
            log.save(step, save.end_s - save.start_s)
            yield save.end_s
    if attempt.failure:
        log.lines += _last_words(attempt, error_s)
        yield attempt.end_s - 0.5
    else:
        log.mark("after training is done", attempt.stopped_s + error_s)
        yield attempt.stopped_s


def _last_words(attempt: Attempt, error_s: float) -> list[str]:
    job, failure = attempt.launch.job, attempt.failure
    assert failure
    if failure.hangs:
        return list(_watchdogs(attempt, error_s))
    if failure.state == "FAILED":
        prefix = f"[rank{failure.planted.ranks[0]}]: "
        return [
            f"{prefix}Traceback (most recent call last):",
            f"{prefix}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.91 GiB.",
        ]
    host = attempt.launch.seats.cluster.host_names[attempt.hosts[0]]
    when = stamp(attempt.end_s, "%Y-%m-%dT%H:%M:%S")
    why = "PREEMPTION" if failure.state == "PREEMPTED" else "NODE FAILURE"
    return [
        f"slurmstepd: error: *** JOB {job.job_id} ON {host} CANCELLED AT {when} DUE TO {why} ***"
    ]


def _watchdogs(attempt: Attempt, error_s: float) -> Iterator[str]:
    """Of the ranks that had waited longest. The launcher kills the rest."""
    timeout_ms = round(attempt.launch.job.timeout_s * 1e3)
    waiting = flight_recorder.enqueued(attempt).filter(~pl.col("finished"))
    first = waiting.unique("rank", keep="first", maintain_order=True).sort("start_s", "rank")
    for row in first.head(_WATCHDOGS_HEARD).iter_rows(named=True):
        op = (
            "ALLTOALL_BASE"
            if row["role"] == "expert"
            else _WATCHDOG_OPS.get(row["op"], "COALESCED")
        )
        when = stamp(row["start_s"] + timeout_ms / 1e3 + error_s, "%m%d %H:%M:%S.%f000")
        count = row["size_bytes"] // 2
        yield (
            f"[rank{row['rank']}]:[E{when} ProcessGroupNCCL.cpp:629] [Rank {row['place']}] "
            f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={row['launch']}, "
            f"OpType={op}, NumelIn={count}, NumelOut={count}, Timeout(ms)={timeout_ms}) "
            f"ran for {timeout_ms} milliseconds before timing out."
        )
