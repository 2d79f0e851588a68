"""MLPerf Training's score for a set of results, beside the time that they would be billed for."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# From mlcommons/training_policies. Logs spell the names with and without separators.
_RUNS_NEEDED = {
    "llama31405b": 3,
    "deepseekv3671b": 3,
    "gpt3": 3,
    "llama318b": 10,
    "gptoss20b": 10,
    "llama270blora": 10,
}


@dataclass
class Score:
    benchmark: str
    runs_needed: int | None
    converged_runs: int
    mean_time_to_train_min: float | None
    billed_min: float | None
    """One run's mean, from its first line to its last: initialisation is on the bill."""
    billed_gpu_hours: float | None
    """Of all the runs together."""
    scaling_factor: float | None = None
    olympic_mean_min: float | None = None
    score_min: float | None = None
    note: str | None = None


def score(jobs: Sequence[Mapping[str, Any]]) -> Score | None:
    """None unless all of the jobs are results of one benchmark."""
    benchmarks = {re.sub(r"[^a-z0-9]", "", (job["benchmark"] or "").lower()) for job in jobs}
    if len(benchmarks) != 1 or not (benchmark := benchmarks.pop()):
        return None
    times_min = sorted(job["time_to_train_s"] / 60 for job in jobs if job["time_to_train_s"])
    is_billed = all(job["gpu_hours"] and job["gpus"] for job in jobs)
    is_dated = all(job["start"] and job["end"] for job in jobs)
    found = Score(
        benchmark=jobs[0]["benchmark"],
        runs_needed=_RUNS_NEEDED.get(benchmark),
        converged_runs=len(times_min),
        mean_time_to_train_min=statistics.fmean(times_min) if times_min else None,
        billed_min=statistics.fmean((j["end"] - j["start"]).total_seconds() / 60 for j in jobs)
        if is_dated
        else None,
        billed_gpu_hours=sum(job["gpu_hours"] for job in jobs) if is_billed else None,
    )
    setups = {(job["score_factor"], job["gpus"]) for job in jobs}
    if len(setups) > 1:
        found.note = "There is no score: these are results of different submissions."
    elif found.runs_needed is None:
        found.note = (
            f"There is no score: the number of runs that {found.benchmark} needs is unknown."
        )
    elif len(jobs) != found.runs_needed:
        found.note = (
            f"There is no score: {found.benchmark} needs {found.runs_needed} runs, not {len(jobs)}."
        )
    elif len(jobs) - len(times_min) > 1:
        found.note = "There is no score: more than one run has no time to its target."
    else:
        # The fastest and the slowest are dropped. A run that did not converge is the slowest.
        found.olympic_mean_min = statistics.fmean(times_min[1 : len(jobs) - 1])
        found.scaling_factor = jobs[0]["score_factor"]
        found.score_min = found.olympic_mean_min * (found.scaling_factor or 1)
        if found.scaling_factor is None:
            found.note = "No scaling.json is beside the results, so the score is not scaled."
    return found
