"""Notes on a finished analysis: what was assumed, and why a figure is unknown or suspect."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flopledger.analytics.assembly.model import OPEN_STATES, Job
from flopledger.analytics.ledger.steps import first_lasting_nan
from flopledger.analytics.mfu.peak import impossible_mfu_note
from flopledger.analytics.mfu.throughput import Run
from flopledger.analytics.settings import job_settings, whole_setting
from flopledger.core.options import Options

# The best BF16 rows of docs/mfu.md stay well below this.
_UNLIKELY_MFU = 0.7


def caveats(
    job: Job, row: Mapping[str, Any], runs: Sequence[Run], options: Options
) -> Iterator[str]:
    settings = job_settings(job)
    if (row.get("mfu") or 0) > 1:
        yield impossible_mfu_note(row["mfu"], row.get("precision"))
    elif (row.get("mfu") or 0) > _UNLIKELY_MFU and row.get("precision_assumed"):
        yield (
            f"An MFU of {row['mfu']:.0%} is unlikely in {row['precision'].upper()}, which was only "
            "assumed: a job in FP8 has half of it, and one in FP4 a quarter or less."
        )
    if (row.get("mfu") or 0) <= 1 < (row.get("hfu") or 0):
        yield f"An HFU of {row['hfu']:.0%} is impossible: the job recomputes less than was counted."
    if job.attempts and row["gpus"] is None:
        yield "No input gives the number of GPUs, so GPU-hours are unknown: pass --gpus."
    if job.is_scheduled and any(attempt.duration_us is None for attempt in job.attempts):
        yield "No input gives the job's length: ask sacct for Start and ElapsedRaw."
    for name in ("gpus", "seq_len", "global_batch"):
        given, stated = getattr(options, name), whole_setting(settings, name)
        if name == "gpus" and given and row["gpus"] not in (None, given):
            yield f"--gpus {given} was not used: the scheduler's record says {row['gpus']}."
        elif given and stated and given != stated:
            yield f"--{name.replace('_', '-')} {given} was used, though the inputs say {stated}."
    if "score_factor" in settings and row["time_to_train_s"]:
        yield (
            "The time to train is as elapsed; MLPerf multiplies it by "
            f"{float(settings['score_factor']):.4f} for its score."
        )
    if row["state"] == "ABORTED":
        yield "The run stopped without reaching its target, so it has no time to train."
    if row.get("goodput_source") == "counters":
        yield (
            "Counters show only that the GPUs were not idle for a minute. A GPU that is barely "
            "used, or hung in a collective, counts as productive."
        )
    has_died = any(attempt.has_failed for attempt in job.attempts)
    if has_died and row.get("goodput_source") in ("collectives", "counters"):
        yield "Only steps can show what a failure threw away, so lost work counts as productive."
    if not runs and not job.is_scheduled and row.get("gpu_hours") is not None:
        yield "GPU-hours cover only the stretch that these inputs span, not the whole job."
    if runs:
        yield from _about_steps(job, runs)


def _about_steps(job: Job, runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        if (step := first_lasting_nan(run.steps)) is not None:
            yield f"The loss is not a number from step {step:,} on, so those steps are lost work."
    last = job.attempts[-1]
    if last.has_failed and not last.steps.is_empty() and not last.saved_steps:
        yield "The last attempt failed with no checkpoint on record, so its steps are lost work."
    if last.state in OPEN_STATES and not last.has_ended:
        yield "No input shows the job ending, so its steps since the last checkpoint count as kept."
    for attempt, run in zip(job.attempts, runs, strict=True):
        if run.gpus and attempt.allocated_gpus and run.gpus < attempt.allocated_gpus:
            yield (
                f"The trainer ran on {run.gpus:,} of the {attempt.allocated_gpus:,} GPUs held; "
                "the time of the others is unknown."
            )
