"""A TensorBoard event file. Its tags tell which trainer wrote it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from flopledger.core.errors import InputError
from flopledger.core.facts import LOG_FACTS, Kind
from flopledger.core.frames import Frames
from flopledger.ingest.formats import megatron
from flopledger.ingest.parsing.event_records import Point, is_header, points
from flopledger.ingest.parsing.json_values import json_object
from flopledger.ingest.parsing.logs import fact, figure, setting
from flopledger.ingest.parsing.side_files import model_config
from flopledger.ingest.parsing.times import checked_us
from flopledger.ingest.parsing.values import amount, count
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source


class _Tags(NamedTuple):
    trainer: str
    loss: str
    timer: str = ""
    tflops: str = ""
    mfu_percent: str = ""
    batch: str = ""
    data_wait: str = ""
    data_wait_percent: str = ""
    counts_from: int = 1


_WRITERS = (
    _Tags(
        "megatron",
        "lm loss",
        "iteration-time",
        "throughput",
        batch="batch-size",
        data_wait="batch-generator-time",
    ),
    _Tags(
        "megatron_deepspeed",
        "lm-loss-training/lm loss",
        "iteration-time/iteration-time",
        batch="batch-size/batch-size",
    ),
    _Tags(
        "torchtitan",
        "loss_metrics/global_avg_loss",
        "time_metrics/end_to_end(s)",
        "tflops",
        "mfu(%)",
        data_wait_percent="time_metrics/data_loading(%)",
    ),
    _Tags(
        "maxtext",
        "learning/loss",
        "perf/step_time_seconds",
        "perf/per_device_tflops_per_sec",
        counts_from=0,
    ),
    _Tags(
        "nemo",
        "reduced_train_loss",
        "train_step_timing in s",
        "TFLOPS_per_GPU",
        batch="global_batch_size",
        counts_from=0,
    ),
    *(
        _Tags("tensorboard", loss)
        for loss in ("train/loss", "train_loss_step", "train_loss", "training/loss", "Loss/train")
    ),
    _Tags("tensorboard", "loss"),
)
_EVALUATION = re.compile(
    r"(?:.*/)?lm loss validation|validation_metrics/loss|val_loss|val/loss|eval/avg_loss|Loss/val"
)
# Hugging Face's Trainer writes these.
_EVAL_RUNTIME = re.compile(r"eval/(?:.+_)?runtime")
_FINISHED = "train/train_loss"
_TEXT = "/text_summary"


def recognises(source: Source) -> bool:
    return is_header(source.head)


def read(reading: Reading) -> Frames:
    """A record's number serves as its line."""
    every = list(points(reading))
    tags = {point.tag for point in every if isinstance(point.value, float)}
    if (writer := next((one for one in _WRITERS if one.loss in tags), None)) is None:
        shown = ", ".join(repr(tag[:40]) for tag in sorted(tags)[:5]) or "none"
        faults = "".join(f"; {warning}" for warning in reading.warnings()[:1])
        raise InputError(f"no training loss is among its scalars ({shown}){faults}")
    facts = [setting("trainer", writer.trainer) | {"line": 0}]
    for point, beside in _with_others_of_its_step(every, writer):
        try:
            found = list(_facts(point, beside, writer))
        except InputError as error:
            reading.skip(point.record, error, "record")
            continue
        reading.records += bool(found)
        facts += [one | {"line": point.record} for one in found]
    reading.require_records("training step")
    return {LOG_FACTS: LOG_FACTS.from_rows(facts)}


def _with_others_of_its_step(
    every: list[Point], writer: _Tags
) -> list[tuple[Point, Mapping[str, Any]]]:
    """Each scalar has a record of its own. A step that is logged again begins anew."""
    latest: dict[int, dict[str, Any]] = defaultdict(dict)
    paired: list[tuple[Point, Mapping[str, Any]]] = []
    for point in every:
        if point.tag in writer[1:] and isinstance(point.value, float):
            if point.tag in latest[point.step]:
                latest[point.step] = {}
            latest[point.step][point.tag] = point.value
        paired.append((point, latest[point.step] if point.tag == writer.loss else {}))
    return paired


def _facts(point: Point, beside: Mapping[str, Any], writer: _Tags) -> Iterator[Fact]:
    if isinstance(point.value, str):
        yield from _settings(point.tag.removesuffix(_TEXT), point.value)
    elif point.record == 1 and not point.tag:
        yield fact(Kind.CLOCK, time=_time_us(point))
    elif point.value is None:
        return
    elif point.tag == writer.loss:
        batch = figure(beside.get(writer.batch))
        yield fact(
            Kind.STEP,
            step=count(point.step, "the step") + 1 - writer.counts_from,
            time=_time_us(point),
            loss=None if point.value < 0 and writer.trainer == "torchtitan" else point.value,
            duration_s=min(figure(beside.get(writer.timer)) or 0, 1e7) or None,
            global_batch=count(batch, "the batch size", 2**31) if batch else None,
            tflops=figure(beside.get(writer.tflops)),
            mfu=figure(beside.get(writer.mfu_percent), 0.01),
        )
        if waited_s := _data_wait_s(beside, writer):
            yield fact(Kind.TIMER, "data_wait", duration_s=min(waited_s, 1e7))
    elif _EVALUATION.fullmatch(point.tag):
        yield fact(Kind.EVAL_END, time=_time_us(point))
    elif _EVAL_RUNTIME.fullmatch(point.tag):
        seconds = amount(point.value, "the evaluation's time", 1e7)
        yield fact(Kind.TIMER, "eval", time=_time_us(point), duration_s=seconds)
    elif point.tag == _FINISHED:
        # Its step is the last one, which need not be among those logged.
        yield fact(Kind.STEP, step=count(point.step, "the step"), time=_time_us(point))
        yield fact(Kind.END, "trainer", value="COMPLETED", time=_time_us(point))


def _data_wait_s(beside: Mapping[str, Any], writer: _Tags) -> float | None:
    share = figure(beside.get(writer.data_wait_percent), 0.01) or 0
    return figure(beside.get(writer.data_wait)) or figure(beside.get(writer.timer), share)


def _time_us(point: Point) -> int:
    return checked_us(round(amount(point.time_s, "the wall time") * 1e6))


def _settings(name: str, text: str) -> Iterator[Fact]:
    if name in megatron.ARGUMENTS:
        yield setting(name, text)
    elif name == "model_config":
        with suppress(InputError, RecursionError):
            config = model_config(json_object(text))
            yield fact(Kind.SETTING, "model_config", value=config)


FORMAT = Format("tensorboard", recognises, read)
