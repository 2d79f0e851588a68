"""Helpers for turning a trainer's own settings into the common ones."""

import json
from collections.abc import Mapping

from flopledger.analytics.assembly.model import Attempt


def take(attempt: Attempt, scope: str) -> dict[str, str]:
    """The settings named `scope.*`. Those of every scope leave the attempt."""
    stated, prefix = attempt.settings, f"{scope}."
    attempt.settings = {name: value for name, value in stated.items() if "." not in name}
    return {n.removeprefix(prefix): value for n, value in stated.items() if n.startswith(prefix)}


def sizes(stated: Mapping[str, str], names: Mapping[str, str]) -> dict[str, int]:
    """The whole numbers among `stated`, under the new names that `names` gives for the old."""
    return {
        new: int(text)
        for old, new in names.items()
        if (text := stated.get(old, "")).isdecimal() and len(text) < 16
    }


def config_text(model_type: str, shape: Mapping[str, object]) -> str:
    """As Hugging Face's `config.json` would state it."""
    return json.dumps({"model_type": model_type, **shape}, sort_keys=True)


def complete_at(attempt: Attempt, last_step: int | None) -> None:
    """For trainers that say nothing when they finish. Exit handlers may still print a traceback."""
    if last_step:
        attempt.settings["total_steps"] = str(last_step)
    if last_step and attempt.last_step == last_step and attempt.state in (None, "FAILED"):
        attempt.state = "COMPLETED"
