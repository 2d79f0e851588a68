"""The `trainer_state.json` of Hugging Face's Trainer. It has no timestamps and names no GPU."""

import re
from collections.abc import Iterator
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import LOG_FACTS, Kind
from flopledger.core.frames import Frames
from flopledger.ingest.parsing.json_values import is_json_with, json_object
from flopledger.ingest.parsing.logs import fact, figure, require_steps, setting
from flopledger.ingest.parsing.values import amount, count, real
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source

_EVAL_RUNTIME = re.compile(r"eval_(?:.+_)?runtime")


def recognises(source: Source) -> bool:
    return is_json_with(source, "global_step", "log_history")


def read(reading: Reading) -> Frames:
    """An entry's place in the history serves as its line."""
    state = json_object(reading.source.read_text())
    history = state.get("log_history")
    if not isinstance(history, list):
        raise InputError("log_history is not a list")
    facts = []
    for number, entry in enumerate(history, 1):
        try:
            found = list(_entry_facts(entry))
        except InputError as error:
            reading.skip(number, error, "log_history entry")
            continue
        reading.records += bool(found)
        facts += [one | {"line": number} for one in found]
    # The file is written with a checkpoint, or when training is over.
    if done := count(state.get("global_step"), "global_step"):
        closing = [fact(Kind.STEP, step=done), fact(Kind.SAVED, step=done)]
        closing += [
            setting(f"trainer_state.{name}", round(size))
            for name in ("max_steps", "train_batch_size")
            if (size := figure(state.get(name)))
        ]
        facts += [one | {"line": len(history) + 1} for one in closing]
    frame = LOG_FACTS.from_rows(facts)
    require_steps(reading, frame, "a global_step above 0")
    return {LOG_FACTS: frame}


def _entry_facts(entry: Any) -> Iterator[Fact]:
    if not isinstance(entry, dict):
        raise InputError("not a JSON object")
    step = count(entry.get("step"), "step")
    if "loss" in entry and step:
        loss = None if entry["loss"] is None else real(entry["loss"], "the loss")
        yield fact(Kind.STEP, step=step, loss=loss)
    if seconds := [amount(v, k, 1e8) for k, v in entry.items() if _EVAL_RUNTIME.fullmatch(k)]:
        yield fact(Kind.TIMER, "eval", step=step, duration_s=sum(seconds))
    if tokens := figure(entry.get("num_input_tokens_seen")):
        yield fact(Kind.FIGURE, "tokens_seen", step=step, tokens=tokens)
    if "train_runtime" not in entry:
        return
    # Time since this process began training: in the closing summary, and in some versions' steps.
    runtime_s = amount(entry["train_runtime"], "train_runtime", 1e9)
    yield fact(Kind.TIMER, "runtime", step=step, duration_s=runtime_s)
    if "loss" not in entry and not seconds:
        mean = None if entry.get("train_loss") is None else real(entry["train_loss"], "train_loss")
        rate = figure(entry.get("train_samples_per_second"))
        samples = round(min(rate * runtime_s, 2**53)) if rate else None
        yield fact(Kind.END, "trainer", value="COMPLETED", step=step, loss=mean, samples=samples)


FORMAT = Format("trainer_state", recognises, read)
