"""Settle what a job ran with, from its flags, its attempts and its side files."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from flopledger.core.options import Options

if TYPE_CHECKING:  # They need Polars, which the calculator does without.
    from flopledger.analytics.assembly.model import Attempt, Job

SIDE_CONFIG = "side_model_config"
"""The setting that holds a `config.json` found nearby, as against the shape that a log prints."""


def job_settings(job: "Job") -> dict[str, str]:
    settings = {SIDE_CONFIG if k == "model_config" else k: v for k, v in job.settings.items()}
    for attempt in job.attempts:
        settings |= attempt.settings
    return settings


def attempt_settings(job: "Job", attempt: "Attempt") -> dict[str, str]:
    """Other attempts fill its gaps, except in what may well differ from one to the next."""
    own_only = ("printed_", "recompute", "checkpoint_activations")
    shared = {k: v for k, v in job_settings(job).items() if not k.startswith(own_only)}
    return shared | attempt.settings


def whole_setting(settings: Mapping[str, str], name: str, digits: int = 10) -> int | None:
    text = settings.get(name, "").removesuffix(".0")
    return int(text) or None if text.isdecimal() and len(text) <= digits else None


def trainer_of(settings: Mapping[str, str]) -> str:
    """The trainer's name in letters alone, such as `llmc`."""
    return re.sub(r"[^a-z]", "", settings.get("trainer", "").lower())


def gpu_counts(
    attempt: "Attempt", job: "Job", options: Options, seen: int | None
) -> tuple[int | None, int | None]:
    """GPUs held, and GPUs that the trainer ran on. A scheduler's count is the bill, so it wins."""
    logged = whole_setting(job.settings | attempt.settings, "gpus")
    if (held := attempt.allocated_gpus) is not None:
        return held, min(logged or held, held)
    held = options.gpus or logged or seen
    return held, held
