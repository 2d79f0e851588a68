"""Which tailed file a log record is from, and of what format."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flopledger.core.facts import LIVE_TRAINER
from flopledger.ingest.formats import inspector, kernel_log
from flopledger.ingest.otlp.events import PREFIX
from flopledger.ingest.reading import Format

INSPECTOR, KERNEL = inspector.FORMAT.name, kernel_log.FORMAT.name


class Feed(NamedTuple):
    """One tailed file."""

    format: str
    host: str
    path: str
    job: str | None
    writer: str
    zone: str | None
    sampling_s: tuple[str, str] | None


def feed_of(
    attributes: Mapping[str, Any], text: str, trainers: Sequence[Format], zone: str | None
) -> Feed:
    def stated(name: str) -> str:
        return str(attributes.get(name) or "")

    path = stated("log.file.path") or stated("log.file.name")
    name = stated(f"{PREFIX}format")
    if any(name == trainer.name for trainer in trainers):
        name = LIVE_TRAINER
    elif not name and inspector.SIGNATURE.search(text):
        name = INSPECTOR
    elif not name:
        name = KERNEL if kernel_log.SIGNATURE.search(text) else LIVE_TRAINER if path else ""
    sampling_s = stated(f"{PREFIX}sample_window_s"), stated(f"{PREFIX}sample_period_s")
    return Feed(
        format=name,
        host=stated("host.name"),
        path=path,
        job=stated(f"{PREFIX}job") or None,
        writer=stated(f"{PREFIX}writer") or stated(f"{PREFIX}job"),
        zone=stated(f"{PREFIX}tz") or zone,
        sampling_s=sampling_s if all(sampling_s) else None,
    )
