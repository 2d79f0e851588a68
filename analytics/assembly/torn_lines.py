"""Rejoin arguments that `srun --label` cut in two, which it does wherever a buffer ends."""

import re
from collections.abc import Sequence

from flopledger.analytics.assembly.log_facts import Fact
from flopledger.core.facts import Kind

_ARGUMENT = re.compile(r"\s*([a-z]\w+) \.+ (\S+)")
_WHOLE_VALUE = re.compile(r"\d+|True|False|None")


def mend(facts: Sequence[Fact]) -> list[Fact]:
    mended: list[Fact] = []
    for fact in facts:
        before = mended[-1] if mended and mended[-1]["line"] == fact["line"] - 1 else None
        if fact["kind"] != Kind.FRAGMENT or before is None:
            mended.append(fact)
            continue
        joined = (before["value"] or "") + fact["value"]
        is_same_task = before["kind"] == Kind.FRAGMENT and before["name"] == fact["name"]
        if before["kind"] == Kind.SETTING and _WHOLE_VALUE.fullmatch(joined):
            mended[-1] = before | {"value": joined}
        elif is_same_task and (match := _ARGUMENT.fullmatch(joined)):
            mended[-1] = before | {"kind": Kind.SETTING, "name": match[1], "value": match[2]}
        else:
            mended.append(fact)
    return [fact for fact in mended if fact["kind"] != Kind.FRAGMENT]
