"""NeMo's three step records: DLLogger's JSON, NeMo 1's progress bar and NeMo 2's line."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import Kind
from flopledger.ingest.parsing import config_lines, launcher
from flopledger.ingest.parsing.json_values import json_object
from flopledger.ingest.parsing.logs import COUNT, fact, figure, log_format, setting
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount, count, real
from flopledger.ingest.reading import Fact

_TIMER = "train_step_timing in s"
_RECORD = re.compile(r"DLLL (\{.*\})?")
_LINE = re.compile(r"Training epoch \d+, iteration \d+/(\d{1,12}) ")
_LINE_FIELD = re.compile(r"\| ([\w ]{1,40}): ([-+\w.]+?)(?= \||\s*$|\[NeMo)")
_BAR = re.compile(rf"Epoch \d+: .{{0,80}}?\| *{COUNT}/\d+ \[")
_BAR_FIELD = re.compile(r", ([\w ]{1,40})=([-+\w.]+)(?=[,\]])")
_PROCESSES = re.compile(rf"All distributed processes registered\. Starting with {COUNT} processes")
_SAVE_TIMER = re.compile(
    r"Global Checkpoint Save : Rank: 0 : .{0,200}Save duration: (\d{1,7}\.\d+)s"
)
_SAVED = re.compile(rf"Async checkpoint save for step {COUNT} .{{0,1000}}finalized successfully")
_PADDED_VOCAB = re.compile(rf"Padded vocab_size: {COUNT},")
_VALIDATING = re.compile(r"Validation: iteration \d|Validation DataLoader \d")
# Their tokenizer's name is all that a DLLogger file says of the vocabulary.
_VOCABULARIES = {"GPT2BPETokenizer": 50257}


def parse_line(text: str, times: TimeReader) -> Iterator[Fact]:
    if "DLLL {" in text and (match := _RECORD.search(text)):
        yield from _record_facts(json_object(match[1] or text[match.end() :]), times)
        return
    if _TIMER in text:
        yield from _printed_step(text, times)
    elif match := _PROCESSES.search(text):
        yield fact(Kind.LAUNCH)
        yield setting("gpus", match[1])
    elif match := _SAVE_TIMER.search(text):
        yield fact(Kind.TIMER, "checkpoint", duration_s=float(match[1]))
    elif match := _SAVED.search(text):
        yield fact(Kind.SAVED, step=int(match[1]))
    elif match := _PADDED_VOCAB.search(text):
        yield config_lines.config_setting("padded_vocab_size", match[1])
    elif _VALIDATING.search(text):
        yield fact(Kind.EVAL_END)
    elif "`Trainer.fit` stopped: `max_" in text:
        yield fact(Kind.END, "trainer", value="COMPLETED")
    else:
        yield from config_lines.parse_line(text)
    yield from launcher.parse_line(text, times)


def _printed_step(text: str, times: TimeReader) -> Iterator[Fact]:
    if match := _LINE.search(text):
        fields = dict(_LINE_FIELD.findall(text, match.end()))
    elif match := _BAR.search(text):
        fields = dict(_BAR_FIELD.findall(text, match.end()))
    else:
        return
    if _TIMER not in fields or "global_step" not in fields:
        return
    done = count(fields["global_step"], "global_step") + 1
    if "e" in fields["global_step"]:
        # The bar cuts it to three digits. Its own count is exact while the epoch is the first.
        if match.re is not _BAR or abs(int(match[1]) - done) > 0.01 * done:
            raise InputError(f"global_step is rounded to {fields['global_step']}")
        done = int(match[1])
    total = int(match[1]) + 1 if match.re is _LINE else None
    yield launcher.step(text[: match.start()], times, done, total_steps=total, **_columns(fields))


def _columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    loss, batch = fields.get("reduced_train_loss"), fields.get("global_batch_size")
    return {
        "duration_s": amount(fields[_TIMER], _TIMER, 1e7) if _TIMER in fields else None,
        "loss": None if loss is None else real(loss, "the loss"),
        "global_batch": None if batch is None else count(batch, "global_batch_size", 2**31),
        "tflops": figure(fields.get("TFLOPS_per_GPU")),
    }


def _record_facts(record: dict[str, Any], times: TimeReader) -> Iterator[Fact]:
    data = record.get("data")
    if not isinstance(data, dict):
        return
    time = times.epoch_us(str(record["timestamp"])) if record.get("timestamp") else None
    if record.get("step") == "PARAMETER":
        yield fact(Kind.LAUNCH, time=time)
        stated = {key.removeprefix("cfg/"): value for key, value in data.items()}
        if vocab := _VOCABULARIES.get(str(stated.get("tokenizer/type"))):
            stated.setdefault("vocab_size", vocab)
        stated["peft_scheme"] = stated.get("peft/peft_scheme")
        for name in sorted(config_lines.NAMES & stated.keys()):
            yield config_lines.config_setting(name, stated[name])
    elif _TIMER in data or "reduced_train_loss" in data:
        done = count(record.get("step"), "step") + 1
        yield fact(Kind.STEP, step=done, time=time, **_columns(data))
    elif "val_loss" in data:
        yield fact(Kind.EVAL_END, time=time)


FORMAT = log_format(
    "nemo",
    parse_line,
    step_line=rf'{_TIMER}(?:[:=] ?|": )\d',
    opening_line=r'DLLL \{.{0,200}"PARAMETER"|\[NeMo I ',
    example=f"'global_step: 1 | reduced_train_loss: 11.0 | {_TIMER}: 2.0'",
)
