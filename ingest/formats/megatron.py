"""The standard output of Megatron-LM (2021 to now), Megatron-DeepSpeed and Megatron-Bridge."""

import math
import re
from collections.abc import Iterator

from flopledger.core.errors import InputError
from flopledger.core.facts import Kind
from flopledger.core.models import MEGATRON_MODEL_ARGUMENTS
from flopledger.core.redaction import without_secrets
from flopledger.ingest.parsing import config_lines, launcher
from flopledger.ingest.parsing.launcher import STAMP
from flopledger.ingest.parsing.logs import COUNT, fact, figure, log_format, setting
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount, count, real
from flopledger.ingest.reading import Fact

ARGUMENTS = MEGATRON_MODEL_ARGUMENTS | {
    *("world_size", "seq_length", "global_batch_size", "log_interval", "train_iters"),
    *("eval_interval", "save_interval"),
    *("bf16", "fp16", "fp8", "fp8_hybrid", "fp8_e4m3", "fp4"),
    *("recompute_granularity", "checkpoint_activations", "deepspeed"),
}
_ARGUMENT = re.compile(r"(?<![\w-])([a-z]\w{2,40}) (\.{2,}) (\S(?:.*\S)?)")
# What is left on a line when `srun --label` cuts an argument short, and on the line after it.
_FRAGMENT = re.compile(
    r"\s*(\d+): (?:(?:\[\w+\]:)?( +[a-z]\w{0,47}(?: \.* ?)?)|(\w{0,47} ?\.* ?\w{1,20}))"
)
_ARGUMENT_WIDTH = 48
_STEP = re.compile(rf"(?:\[({STAMP})\] +)?iteration +{COUNT}/ *{COUNT} \|")
# Some forks put an average after a value: `120.5/118.2`, `120.5 (avg 118.2)`.
_FIELD = re.compile(r"([^|:\s][^|:]{0,79}): *([^|\s/]+)[^|]{0,80}\|")
_ELAPSED_UNITS = {"elapsed time per iteration (ms)": 1e3, "elapsed time per iteration (s)": 1}
_BRIDGE_FIGURE = re.compile(r"GPU utilization: ([\d.]+) ?(?:MODEL_)?TFLOP/s/GPU")
_TIMER = re.compile(
    r"(save-checkpoint|load-checkpoint|evaluate)(?:-non-persistent)?"
    r"(?: \.+)?: (?:\([\d.]+, )?(\d{1,12}\.\d+)"
)
_TIMER_ENTRIES = {"save-checkpoint": "checkpoint", "load-checkpoint": "restore", "evaluate": "eval"}
# At --timing-log-level 2, or in 2021's one line of timers. It is the mean of a step.
_DATA_TIMER = re.compile(r"batch.generator(?: \.+)?: (?:\([\d.]+, )?(\d{1,9}\.\d+)")
_MARK = re.compile(rf"\[([^\[\]]{{1,200}})\] datetime: ({STAMP})")
_AT = rf"(?:\[({STAMP})\] +)?"
_STEP_EVENTS = {
    Kind.SAVE_START: re.compile(rf"{_AT}saving (?:\w+ )?checkpoint at iteration +{COUNT}"),
    Kind.SAVED: re.compile(rf"{_AT}successfully saved (?:\w+ )?checkpoint \w+ iteration +{COUNT}"),
    Kind.LOADED: re.compile(rf"{_AT}successfully loaded checkpoint from .* at iteration +{COUNT}"),
    Kind.LOOP_START: re.compile(rf"{_AT}Starting training loop at iteration {COUNT}"),
    Kind.EVAL_END: re.compile(rf"{_AT}validation(?:-\w+)? loss at iteration +{COUNT}"),
}
_WORLD_SIZE = re.compile(rf"using world size: {COUNT}\b(?!$)")
_PADDED_VOCAB = re.compile(rf"padded vocab \(size: \d+\).*\(new size: {COUNT}\)")


def parse_line(text: str, times: TimeReader) -> Iterator[Fact]:
    """Patterns are searched for, not anchored, because launchers put anything in front."""
    if "iteration" in text and (found := list(_iteration_facts(text, times))):
        yield from found
        # Slurm's last word can land in the middle of a step's line.
        if not launcher.shows_an_end(text):
            return
    match = _ARGUMENT.search(text) if " .." in text else None
    is_whole = match and len(match[1]) + len(match[2]) == _ARGUMENT_WIDTH
    if len(text) < 100 and not is_whole and (piece := _FRAGMENT.fullmatch(text)):
        yield fact(Kind.FRAGMENT, piece[1], value=without_secrets(piece[2] or piece[3]))
    elif match and match[1] in ARGUMENTS:
        yield setting(match[1], match[3])
    elif "] datetime: " in text and (match := _MARK.search(text)):
        yield _mark(match[1], times.epoch_us(match[2]))
        return
    elif match := _TIMER.search(text):
        yield fact(Kind.TIMER, _TIMER_ENTRIES[match[1]], duration_s=float(match[2]) / 1e3)
    elif "generator" in text and (match := _DATA_TIMER.search(text)):
        yield fact(Kind.TIMER, "data_wait", duration_s=float(match[1]) / 1e3)
    elif match := _WORLD_SIZE.search(text):
        yield fact(Kind.LAUNCH)
        yield setting("world_size", match[1])
    elif match := _PADDED_VOCAB.search(text):
        yield setting("padded_vocab_size", match[1])
    elif match := _BRIDGE_FIGURE.search(text):
        yield fact(Kind.FIGURE, tflops=figure(match[1]))
    else:
        yield from config_lines.parse_line(text)
    yield from launcher.parse_line(text, times)


def _iteration_facts(text: str, times: TimeReader) -> Iterator[Fact]:
    if match := _STEP.search(text):
        fields = dict(_FIELD.findall(text, match.end()))
        if (timer := next((name for name in _ELAPSED_UNITS if name in fields), None)) is None:
            if launcher.shows_an_end(text) or "Training epoch" in text:  # the latter is NeMo's
                return
            raise InputError(f"the line of iteration {match[2]} is cut short before its time")
        samples, batch = fields.get("consumed samples"), fields.get("global batch size")
        tflops = next((value for name, value in fields.items() if "TFLOP" in name), None)
        yield fact(
            Kind.STEP,
            launcher.rank(text[: match.start()]),
            value="deepspeed" if "TFLOPs" in fields else None,
            step=int(match[2]),
            total_steps=int(match[3]),
            time=times.epoch_us(match[1]) if match[1] else None,
            duration_s=amount(fields[timer], "the elapsed time", 1e10) / _ELAPSED_UNITS[timer],
            samples=count(samples, "consumed samples") if samples else None,
            global_batch=count(batch, "the global batch size", 2**31) if batch else None,
            loss=_loss(fields),
            tflops=figure(tflops),
        )
        if match[2] == match[3]:
            yield fact(Kind.END, "trainer", value="COMPLETED")
        return
    for kind, pattern in _STEP_EVENTS.items():
        if match := pattern.search(text):
            time = times.epoch_us(match[1]) if match[1] else None
            yield fact(kind, step=int(match[2]), time=time)


def _loss(fields: dict[str, str]) -> float | None:
    if loss := fields.get("lm loss") or fields.get("lm-loss") or fields.get("loss"):
        return real(loss, "the loss")
    # Megatron leaves out a loss that is not a number.
    had_nan = figure(fields.get("number of nan iterations"))
    was_skipped = figure(fields.get("number of skipped iterations"))
    names_a_loss = any(name.endswith("loss") for name in fields)
    is_nan = had_nan or (fields.get("grad norm") == "nan" and not was_skipped)
    return math.nan if is_nan and not names_a_loss else None


def _mark(label: str, time_us: int) -> Fact:
    if label == "before the start of training step":
        return fact(Kind.LOOP_START, time=time_us)
    if label == "after training is done" or label.startswith("exiting program"):
        return fact(Kind.END, "trainer", value="COMPLETED", time=time_us)
    return fact(Kind.CLOCK, time=time_us)


FORMAT = log_format(
    "megatron",
    parse_line,
    step_line=r"elapsed time per iteration \(m?s\)",
    opening_line="using world size: ",
    example="'iteration 1/100 | elapsed time per iteration (ms): …'",
)
