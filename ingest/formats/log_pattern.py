"""A team's own log, read by the regular expressions of a `[[log_pattern]]` table."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flopledger.core.errors import FlopledgerError
from flopledger.core.facts import Kind
from flopledger.ingest.parsing import launcher
from flopledger.ingest.parsing.logs import LogFormat, fact, figure, log_format, setting
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount, count, real
from flopledger.ingest.reading import Fact

NAME = "log_pattern"
_EVENT = ("step", "time", "duration_s", "duration_ms")
_COUNTS = ("gpus", "seq_len", "global_batch", "parameters")
# Each key of a table, and the named groups that its expression may have.
_GROUPS = {
    "step": (*_EVENT, "loss", "tokens", "tflops", "mfu_percent"),
    "checkpoint": _EVENT,
    "restore": _EVENT,
    "eval": _EVENT,
    "launch": ("time",),
    "completed": ("time",),
    "setup": (*_COUNTS, "gpu_model", "model", "precision"),
}
_KINDS = {
    "checkpoint": Kind.SAVED,
    "restore": Kind.LOADED,
    "eval": Kind.EVAL_END,
    "launch": Kind.LAUNCH,
}


def formats(tables: Sequence[Mapping[str, Any]]) -> tuple[LogFormat, ...]:
    found = []
    for number, table in enumerate(tables, 1):
        try:
            parser = _Parser(table)
        except ValueError as error:
            raise FlopledgerError(f"[[{NAME}]] number {number} in the settings: {error}") from None
        example = "a line with a number where the pattern's `step` group is"
        found.append(log_format(NAME, parser, step_line=table["step"], example=example))
    return tuple(found)


class _Parser:
    def __init__(self, table: Mapping[str, Any]) -> None:
        if unknown := sorted(table.keys() - {*_GROUPS, "counts_from"}):
            known = ", ".join([*_GROUPS, "counts_from"])
            raise ValueError(f"there is no key {unknown[0]!r}; the keys are {known}")
        if not isinstance(table.get("step"), str):
            raise ValueError("`step` must be given, as one regular expression")
        if table.get("counts_from", 1) not in (0, 1):
            raise ValueError("`counts_from` is the number of the first step: 0 or 1")
        self._shift = 1 - int(table.get("counts_from", 1))
        self._patterns = [
            (key, _compiled(key, text))
            for key in _GROUPS
            if key in table
            for text in (table[key] if isinstance(table[key], list) else [table[key]])
        ]
        if "step" not in self._patterns[0][1].groupindex:
            raise ValueError(r"`step` needs a group for the step's number: (?P<step>\d+)")

    def __call__(self, text: str, times: TimeReader) -> Iterator[Fact]:
        for key, pattern in self._patterns:
            if match := pattern.search(text):
                groups = {name: value for name, value in match.groupdict().items() if value}
                yield from self._facts(key, groups, text[: match.start()], times)
        yield from launcher.parse_line(text, times)

    def _facts(
        self, key: str, groups: dict[str, str], prefix: str, times: TimeReader
    ) -> Iterator[Fact]:
        if key == "setup":
            for name, value in groups.items():
                yield setting(name, count(value, name) if name in _COUNTS else value)
            return
        step = count(groups["step"], "the step") + self._shift if "step" in groups else None
        stamp = groups.get("time")
        time = times.epoch_us(stamp) if stamp else launcher.stamp_us(prefix, times)
        duration_s = _duration_s(groups)
        if key == "completed":
            yield fact(Kind.END, "trainer", value="COMPLETED", time=time)
        elif key != "step":
            yield fact(_KINDS[key], step=step, time=time)
            if duration_s is not None:
                yield fact(Kind.TIMER, key, step=step or 0, duration_s=duration_s, time=time)
        elif step is not None:
            yield launcher.step(
                prefix,
                times,
                step,
                time=time,
                duration_s=duration_s,
                loss=real(groups["loss"], "the loss") if "loss" in groups else None,
                tokens=float(count(groups["tokens"], "tokens")) if "tokens" in groups else None,
                tflops=figure(groups.get("tflops")),
                mfu=figure(groups.get("mfu_percent"), 0.01),
            )


def _duration_s(groups: Mapping[str, str]) -> float | None:
    if "duration_ms" in groups:
        return amount(groups["duration_ms"], "duration_ms", 1e10) / 1e3
    return amount(groups["duration_s"], "duration_s", 1e7) if "duration_s" in groups else None


def _compiled(key: str, text: object) -> re.Pattern[str]:
    if not isinstance(text, str) or not text:
        raise ValueError(f"`{key}` must be a regular expression, in single quotes")
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"`{key}` is not a regular expression: {error}") from None
    if unknown := sorted(pattern.groupindex.keys() - set(_GROUPS[key])):
        known = ", ".join(_GROUPS[key])
        raise ValueError(f"`{key}` cannot have a group {unknown[0]!r}; it can have {known}")
    return pattern
