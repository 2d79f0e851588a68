"""MLPerf Training's result logs: a JSON event after each `:::MLLOG`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import Kind
from flopledger.ingest.parsing.json_values import json_object
from flopledger.ingest.parsing.logs import fact, log_format, setting
from flopledger.ingest.parsing.times import TimeReader, checked_us
from flopledger.ingest.parsing.values import amount, count
from flopledger.ingest.reading import Fact

_MARKER = ":::MLLOG"
_SETTINGS = {
    "submission_benchmark": "model",
    "global_batch_size": "global_batch",
    "max_sequence_length": "seq_len",
    "lowest_numerical_precision_linear": "precision",
    "lora_rank": "lora_rank",
}
_MARKS = {
    "init_start": Kind.LAUNCH,
    "run_start": Kind.LOOP_START,
    "eval_start": Kind.EVAL_START,
    "eval_stop": Kind.EVAL_END,
}
_GPT3_TIMER = "train_step_timing in s"
_GPT3_SEQ_LEN = 2048
_GPT3_LEAST_TOKENS = 2**20


def companions(path: Path) -> list[Path]:
    """Beside the log, or where MLCommons' repositories keep them: `systems/<system>.json`."""
    folder = path.parent
    systems = [folder / "system.json"]
    for system in (folder, *folder.parents)[:3]:
        if system.parent.name == "results":
            systems.append(system.parent.parent / "systems" / f"{system.name}.json")
    return [file for file in (*systems, folder / "scaling.json") if file.is_file()]


def parse_line(text: str, times: TimeReader) -> Iterator[Fact]:
    # Ranks that share one output can put two events on a line, or other text after one.
    for part in text.split(_MARKER)[1:]:
        if part.lstrip().startswith("{"):
            yield from _event_facts(json_object(part[: part.rfind("}") + 1] or part))


def _event_facts(event: dict[str, Any]) -> Iterator[Fact]:
    key, value, metadata = str(event.get("key")), event.get("value"), event.get("metadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    time = None
    if event.get("time_ms") is not None:
        time = checked_us(round(amount(event["time_ms"], "time_ms") * 1e3))
    if key in _SETTINGS and value is not None:
        yield setting(_SETTINGS[key], value)
    if key == "run_stop":
        state = "COMPLETED" if metadata.get("status", "success") == "success" else "ABORTED"
        yield fact(Kind.END, "trainer", value=state, time=time)
    elif key in _MARKS:
        yield fact(_MARKS[key], time=time)
    elif time is not None:
        yield fact(Kind.CLOCK, time=time)

    stats = value if key == "tracked_stats" and isinstance(value, dict) else {}
    if "reduced_train_loss" in stats:
        # Without the loss beside it, train_step_time is a block's average and not a step.
        step_s = stats.get("train_step_time")
        duration_s = None if step_s is None else amount(step_s, "train_step_time", 1e7)
        loss = _loss(stats["reduced_train_loss"])
        yield from _step("tracked", metadata, time=time, duration_s=duration_s, loss=loss)
    elif key == "train_loss":
        yield from _step("loss", metadata, time=time, loss=_loss(value))
    elif key == "eval_start":
        yield from _step("eval", metadata, time=time)
    if _GPT3_TIMER in stats:
        duration_s = amount(stats[_GPT3_TIMER], _GPT3_TIMER, 1e7)
        yield from _gpt3_step("tracked", metadata.get("step"), time=time, duration_s=duration_s)
    elif key in ("eval_start", "eval_accuracy"):
        name = "eval" if key == "eval_start" else "accuracy"
        yield from _gpt3_step(name, metadata.get("epoch_num"), time=time)


def _gpt3_step(name: str, tokens: object, **columns: Any) -> Iterator[Fact]:
    """GPT-3 counts tokens in fields that other benchmarks use for steps or epochs."""
    if isinstance(tokens, int) and tokens >= _GPT3_LEAST_TOKENS and tokens % _GPT3_SEQ_LEN == 0:
        samples = count(tokens // _GPT3_SEQ_LEN, "the count of tokens")
        yield fact(Kind.STEP, f"gpt3.{name}", samples=samples, **columns)


def _step(name: str, metadata: dict[str, Any], **columns: Any) -> Iterator[Fact]:
    """`step` counts samples in some rounds and optimizer steps in others; the analysis decides."""
    position = {
        column: count(metadata[key], key)
        for column, key in (("samples", "samples_count"), ("step", "step"))
        if metadata.get(key) is not None
    }
    if position:
        yield fact(Kind.STEP, name, **position, **columns)


def _loss(value: object) -> float | None:
    if isinstance(value, str) and value.lower() == "nan":
        return math.nan
    try:
        return float(value) if isinstance(value, int | float) else None
    except OverflowError:
        raise InputError("the loss is too large to be a number") from None


FORMAT = log_format(
    "mllog",
    parse_line,
    step_line=rf'{_MARKER}.{{0,2000}}"key"',
    example="a loss or an eval_start with its samples_count",
    companions=companions,
)
