"""Pages saved from dcgm-exporter's /metrics: one, or several in a row."""

import re
from collections import Counter

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.parsing.gpu_samples import GpuSamples, page_id
from flopledger.ingest.parsing.values import real
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_SERIES_START = re.compile(r"^[ \t]*dcgm_\w+ *\{", re.IGNORECASE | re.MULTILINE)
_SAMPLE = re.compile(r"\s*(\w+) *\{(.*)\}\s*(\S+)(?:\s+(\d[\d.]*))?\s*")
_LABEL = re.compile(r'(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
_ESCAPE = re.compile(r"\\(.)")


def recognises(source: Source) -> bool:
    return bool(_SERIES_START.search(source.head_text))


def read(reading: Reading) -> Frames:
    samples = GpuSamples(reading.source.name, reading.warn)
    devices: dict[str, int] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for line, text in reading.source.lines():
        if not _SERIES_START.match(text):
            continue
        try:
            if not (match := _SAMPLE.fullmatch(text)):
                raise InputError("not a complete sample")
            name, label_text, value_text, stamp = match.groups()
            value = real(value_text, name)
            time_us = reading.times.epoch_us(stamp) if stamp else 0
        except InputError as error:
            reading.skip(line, error)
            continue
        reading.records += 1
        if not is_gpu_field(name):
            continue
        if label_text not in devices:
            devices[label_text] = samples.device(_labels(label_text))
        # A series appears once on a page, so its n-th appearance is on the n-th page.
        seen[name, label_text] += 1
        page = 0 if stamp else page_id(reading.source.digest, seen[name, label_text])
        samples.add(devices[label_text], time_us, page, name, value, line)
    reading.require_records("samples")
    return samples.frames()


def _labels(text: str) -> dict[str, str]:
    return {
        name.lower(): _ESCAPE.sub(lambda m: "\n" if m[1] == "n" else m[1], value)
        for name, value in _LABEL.findall(text)
    }


FORMAT = Format("dcgm_exporter", recognises, read)
