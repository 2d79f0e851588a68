"""The steps that a trainer logs."""

import numpy as np
import polars as pl

from flopledger.simulator.arrays import generator
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Attempt, Run


def logged_steps(run: Run, attempt: Attempt, recording: Recording) -> pl.DataFrame:
    """Each with the mean time of the steps since the line before, and their wait for data."""
    launch, job = attempt.launch, run.job
    steps, seconds = launch.steps, launch.seconds().copy()
    waits_s = seconds - launch.seconds(lambda one: one.fault.kind == "data_stall")
    seconds[:1] += job.warm_up_s
    saves = [phase.step for phase in attempt.phases if phase.entry == "checkpoint"]
    logged = (steps % recording.log_every == 0) | (steps == job.steps) | np.isin(steps, saves)
    at = np.flatnonzero(logged)
    wobble = generator(job.seed, launch.attempt, "loss").normal(0, 0.005, len(at))
    loss = 2 + 9 / np.sqrt(steps[at]) + wobble
    loss[steps[at] >= (run.diverged_at or np.inf)] = np.nan
    return pl.DataFrame(
        {
            "step": steps[at],
            "end_s": attempt.step_ends_s[at],
            "mean_s": np.diff(np.cumsum(seconds)[at], prepend=0) / np.diff(at, prepend=-1),
            "loss": loss,
            "data_wait_s": np.diff(np.cumsum(waits_s)[at], prepend=0),
        }
    )
