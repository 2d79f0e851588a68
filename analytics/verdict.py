"""Put a job's figures into words: the conclusion, the next step, and what is missing."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.findings import Finding
from flopledger.analytics.job_telemetry import JobTelemetry
from flopledger.core.results import Cause, Entry

_SMALL_LOSS = 0.02
_LOW_COVERAGE = 0.9

_LOSSES = {
    Entry.STARTUP: (
        "start-up",
        "Cache images, compiled kernels and data indexes, or run longer for each start.",
    ),
    Entry.RESTORE: (
        "loading checkpoints",
        "Speed up checkpoint loading, with sharded files or faster storage.",
    ),
    Entry.CHECKPOINT: ("saving checkpoints", "Save asynchronously, or less often."),
    Entry.EVAL: ("evaluation", "Evaluate less often, or in a separate job."),
    Entry.DATA_WAIT: (
        "waiting for data",
        "Add loader workers or prefetching, or move the data closer.",
    ),
    Entry.STRAGGLER: ("waiting for a slow rank", "Replace the slow rank's host."),
    Entry.STALL: (
        "making no progress",
        "Find why progress stopped, and shorten the collective timeout so that a hang ends sooner.",
    ),
    Entry.LOST_WORK: (
        "steps that were not kept",
        "Save checkpoints more often, and on SIGTERM before a time limit.",
    ),
    Entry.TEARDOWN: ("the time after the last step", "Release the GPUs as soon as training ends."),
    Entry.IDLE: ("idle GPUs", "Release the GPUs that stand unused, or ask for fewer."),
}

_DEATHS = {
    Cause.XID: ("a GPU's Xid", "Restart it; `xid_events` names the GPU."),
    Cause.NODE_FAILURE: ("a node's failure", "Restart it, and ask the provider about the node."),
    Cause.HARDWARE_ERROR: ("a GPU's error", "Find the host in its error stream, and avoid it."),
    Cause.OUT_OF_MEMORY: ("running out of memory", "Use a smaller micro-batch, or more memory."),
    Cause.STORAGE_ERROR: ("a storage error", "Check the file system's space, quota and health."),
    Cause.PROGRAM_ERROR: ("an error in the program", "Mend the error before restarting."),
    Cause.CUDA_ERROR: ("a CUDA error", "Add the hosts' kernel logs: an Xid tells code from GPU."),
    Cause.NETWORK_ERROR: ("a lost connection", "Find the first error among all ranks' logs."),
    Cause.WATCHDOG: ("a collective that timed out", _LOSSES[Entry.STALL][1]),
}

_STEPS = "A trainer log or an event table with steps, for exact goodput and MFU."
_SCHEDULER = "The job's record from `sacct -D -P`, for the billed time and the time in the queue."
_COLLECTIVES = "NCCL Inspector files, to find a slow rank."
_DUMPS = "Flight Recorder dumps (TORCH_NCCL_DUMP_ON_TIMEOUT=1), to name the rank behind a hang."
_COUNTERS = "DCGM or nvidia-smi samples, for the GPU's model and idle time."


def missing_inputs(job: Job, telemetry: JobTelemetry, ledger: Counter[Entry]) -> list[str]:
    has_steps = any(not attempt.steps.is_empty() for attempt in job.attempts)
    stalled = ledger[Entry.STALL] > _SMALL_LOSS * ledger.total()
    is_traced = telemetry.launches or telemetry.op_traces
    wanted = (
        (_STEPS, not has_steps),
        (_DUMPS, stalled and not (telemetry.dump_sets or telemetry.sdk)),
        (_SCHEDULER, not job.is_scheduled),
        (_COLLECTIVES, not (is_traced or any(len(one.calls) for one in telemetry.sdk))),
        (_COUNTERS, telemetry.series is None),
    )
    return [text for text, is_missing in wanted if is_missing]


def verdict(
    row: Mapping[str, Any],
    ledger: Counter[Entry],
    findings: Sequence[Finding],
    cause: Cause | None = None,
) -> tuple[str, str]:
    """The conclusion and the next step. `findings` come most costly first."""
    if row["gpus"] == 0:
        return "The job held no GPUs.", "Nothing."
    if not row["attempts"]:
        return "The job never started.", "Nothing: it has used no GPU time."
    sentences = [finding.summary for finding in findings[:2]]
    next_step = findings[0].action if findings else None
    if cause in _DEATHS:
        sentences.append(f"It died of {_DEATHS[cause][0]}.")
        next_step = next_step or _DEATHS[cause][1]
    known_us = ledger.total() - ledger[Entry.UNKNOWN]
    if row.get("goodput") is None:
        opening = [] if findings else ["Cannot tell how well the GPUs were used."]
        advice = _add(row["missing_inputs"][0]) if row["missing_inputs"] else "See the notes."
        return " ".join([*opening, *sentences]), next_step or advice

    opening_text = f"Goodput {row['goodput']:.1%}"
    if row["goodput_source"] != "steps":
        opening_text += f" (estimated from {row['goodput_source']})"
    if row["coverage"] < _LOW_COVERAGE:
        opening_text += f" over the {row['coverage']:.0%} of the time that has evidence"
    if row.get("mfu") is not None and row["mfu"] <= 1:
        opening_text += f", MFU {'about ' if row['mfu_source'] != 'steps' else ''}{row['mfu']:.1%}"
    worst = max(_LOSSES, key=lambda entry: ledger[entry])
    if ledger[worst] >= _SMALL_LOSS * known_us:
        what, advice = _LOSSES[worst]
        opening_text += f"; the largest loss is {what}."
    elif row["goodput_source"] == "steps":
        opening_text += "; no loss stands out."
        advice = "Nothing in the ledger needs action."
    else:
        opening_text += "; these inputs show no loss, but can miss one."
        advice = _add(_STEPS)
    return " ".join([opening_text, *sentences]), next_step or advice


def _add(missing_input: str) -> str:
    return "Add " + re.sub(r"^(A|An|The) ", lambda article: article[0].lower(), missing_input)
