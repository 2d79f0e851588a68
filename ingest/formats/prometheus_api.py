"""Replies of Prometheus's query API, one or several in a row, and VictoriaMetrics' export."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.ingest.parsing.fabric_series import FabricSeries, is_fabric_metric
from flopledger.ingest.parsing.gpu_samples import GpuSamples
from flopledger.ingest.parsing.json_values import NotJsonError, json_at
from flopledger.ingest.parsing.series import queried_field
from flopledger.ingest.parsing.values import real
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_REPLY = re.compile(r'"(?:resultType|errorType)"\s*:\s*"')
_SERIES = re.compile(r'"metric"\s*:\s*\{')
# A reply that was pasted can have its command above it.
_START = re.compile(
    r'(?m)^[ \t]*(?:\[\s*)*\{\s*"(?:status|data|result|metric|values?"|error|isPartial)'
)
_HEAD_CHARS = 4096
_SPACE = re.compile(r"(?:\s|```)*")


def recognises(source: Source) -> bool:
    if not (start := _START.search(source.head_text, 0, _HEAD_CHARS)):
        return False
    opening = source.head_text[start.start() : start.end() + _HEAD_CHARS]
    is_first = not source.head_text[: start.start()].strip()
    return bool(_REPLY.search(opening) or (is_first and _SERIES.search(opening)))


def read(reading: Reading) -> Frames:
    samples = GpuSamples(reading)
    fabric, has_gpus = FabricSeries(Path(reading.source.name).stem), False
    every = (one for reply in _replies(reading) for one in _series(reply, reading))
    for number, series in enumerate(every, 1):
        try:
            labels, points = _parse(series)
            if is_fabric_metric(name := labels.get("__name__", "")):
                for stamp, value in (point for point in points if point[1] is not None):
                    time_us = reading.times.epoch_us(str(stamp))
                    fabric.add(name, labels, time_us, 0, real(value, name))
            elif name := queried_field(reading, name, labels) or "":
                has_gpus = True
                readings = [
                    (reading.times.epoch_us(str(stamp)), real(value, name))
                    for stamp, value in points
                    if value is not None
                ]
                device = samples.device(labels)
                for time_us, value in readings:
                    samples.add(device, time_us, 0, name, value, 0)
        except InputError as error:
            reading.skip(number, error, "series")
            continue
        reading.records += len(points)
    reading.require_records("samples: the query matched nothing")
    others = fabric.frames()
    return {**samples.frames(), **others} if has_gpus or not others else others


def _replies(reading: Reading) -> Iterator[object]:
    text = reading.source.read_text()
    try:
        yield orjson.loads(text)
        return
    except orjson.JSONDecodeError:
        start = _START.search(text)
        at, found = start.start() if start else 0, 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        try:
            reply, at = json_at(text, space.end())
        except NotJsonError as error:
            if not found:
                raise
            reading.skip(error.line, f"{error.reason}; the rest was not read")
            return
        found += 1
        yield reply


def _series(reply: object, reading: Reading, depth: int = 0) -> Iterator[object]:
    """A whole reply, or the part of one that `jq` left."""
    if isinstance(reply, list) and depth < 4:
        for part in reply:
            yield from _series(part, reading, depth + 1)
    elif not isinstance(reply, dict) or "metric" in reply or depth >= 4:
        yield reply
    elif reply.get("status") == "error":
        raise InputError(f"the query failed: {str(reply.get('error'))[:200]}")
    elif reply.get("resultType") in ("scalar", "string"):
        raise InputError("the query gave one number, not series")
    else:
        if reply.get("warnings") or reply.get("isPartial"):
            reading.warn(f"the reply may be incomplete: {str(reply.get('warnings', ''))[:200]}")
        yield from _series(reply.get("data", reply.get("result")), reading, depth + 1)


def _parse(series: object) -> tuple[dict[str, str], list[Any]]:
    if not isinstance(series, dict) or not isinstance(series.get("metric"), dict):
        raise InputError("not a series with its labels under `metric`")
    points = series.get("values", [series["value"]] if "value" in series else None)
    if isinstance(stamps := series.get("timestamps"), list) and isinstance(points, list):
        if len(stamps) != len(points):
            raise InputError("its values and timestamps differ in number")
        points = [list(point) for point in zip(stamps, points, strict=True)]
    if not isinstance(points, list) or any(type(p) is not list or len(p) != 2 for p in points):
        raise InputError("its points are not pairs of a time and a value")
    return {name.lower(): str(text) for name, text in series["metric"].items()}, points


FORMAT = Format("prometheus_api", recognises, read)
