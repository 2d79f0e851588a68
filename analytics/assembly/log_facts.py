"""The facts of one log, as rows of LOG_FACTS with their times in epoch microseconds."""

from collections.abc import Sequence
from typing import Any

from flopledger.core.facts import Kind

Fact = dict[str, Any]


def of_kind(facts: Sequence[Fact], *kinds: Kind) -> list[Fact]:
    return [fact for fact in facts if fact["kind"] in kinds]


def settings_of(facts: Sequence[Fact]) -> dict[str, str]:
    stated = of_kind(facts, Kind.SETTING)
    # Interleaved output can print a `None` after the value that replaced it.
    return {f["name"]: f["value"] for f in sorted(stated, key=lambda f: f["value"] != "None")}
