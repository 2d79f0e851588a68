"""Kernel lines and telemetry's signals, as one list of symptoms with their meanings."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.health import signals
from flopledger.analytics.spans import Span
from flopledger.core import xids
from flopledger.core.frames import US_PER_DAY, US_PER_S, with_epoch_us
from flopledger.core.xids import Meaning, Severity, critical, degraded

DATED, UNDATED = "dated", "undated"
YEARLESS, UPTIME = "yearless", "uptime"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR_SLACK_US = 31 * US_PER_DAY
_RATE_BUCKET_US = 600 * US_PER_S
_MIN_SILENCE_US = 120 * US_PER_S
_MIN_MISSED_SCRAPES = 3

_PCIE = degraded(
    "errors on the GPU's PCIe link",
    "Compare its link's width and speed with its peers' in `nvidia-smi -q`, and have it reseated.",
)
_NVLINK = degraded(
    "errors on the GPU's NVLinks", "See which link in `nvidia-smi nvlink -e`, and have it checked."
)
_SILENT = critical(
    "the GPU stopped reporting while its peers went on",
    "See whether `nvidia-smi` still lists it, and read the kernel log for an Xid.",
)
_THROTTLES = {
    signals.THERMAL: (
        "thermal",
        degraded("heat lowered the GPU's clock", "Have its cooling and airflow checked."),
    ),
    signals.POWER_BRAKE: (
        "power",
        degraded("the node's power brake slowed the GPU", "Have its power supplies checked."),
    ),
    signals.LOW_POWER_CAP: (
        "power",
        degraded(
            "the GPU is capped at less power than its peers",
            "Compare `nvidia-smi -q -d POWER` with theirs, and raise its limit.",
        ),
    ),
}


class _Counter(NamedTuple):
    kind: str
    meaning: Meaning
    words: str
    floor: int = 1
    """The rise in ten minutes that counts. Healthy links and memory correct a few errors."""
    is_state: bool = False
    """A value above zero is a fault now, even if it was first seen that way."""


_REMAPPED = xids.REMAP_PENDING._replace(title="a faulty memory row was remapped")
_COUNTERS = {
    "ecc_double_bit_errors": _Counter("ecc", xids.DOUBLE_BIT, "Double-bit ECC errors", 1, True),
    "ecc_single_bit_errors": _Counter("ecc", xids.SINGLE_BITS, "Single-bit ECC errors", 100),
    "row_remap_failed": _Counter("row_remap", xids.REMAP_FAILED, "The remap failure flag", 1, True),
    "row_remap_pending": _Counter("row_remap", xids.REMAP_PENDING, "The remap flag", 1, True),
    "remapped_rows_correctable": _Counter("row_remap", _REMAPPED, "Rows remapped as a precaution"),
    "remapped_rows_uncorrectable": _Counter(
        "row_remap", _REMAPPED._replace(stops_work=True), "Rows remapped for uncorrectable errors"
    ),
    "pcie_replays": _Counter("pcie", _PCIE, "PCIe replays", 80),
    "nvlink_crc_errors": _Counter("nvlink", _NVLINK, "NVLink CRC errors", 1000),
    "nvlink_replays": _Counter("nvlink", _NVLINK, "NVLink replays", 100),
    "nvlink_recoveries": _Counter("nvlink", _NVLINK, "NVLink recoveries"),
}


class Symptom(NamedTuple):
    node: str
    """The short host name, or else whatever stands for one machine."""
    has_host: bool
    gpu: str
    """Empty for a switch."""
    kind: str
    meaning: Meaning
    clock: str
    start_us: int
    end_us: int
    stream: int
    text: str
    records: int = 1
    code: int | None = None
    is_logged: bool = False
    is_standing: bool = False
    recovered_us: int | None = None
    order: float = 0
    """Tells apart lines of the same second."""


def kernel_symptoms(
    lines: pl.DataFrame, streams: Mapping[int, Stream], hosts: Mapping[str, str], span: Span | None
) -> Iterator[Symptom]:
    """`lines` are KERNEL_BURSTS. `span` is the extent of the dated evidence, which gives years.

    For lines that name no host, `hosts` may have that of their GPU or their file.
    """
    # dmesg and the syslog of one boot hold the same lines, and only the syslog dates them.
    same_line = ("node", "gpu", "kind", "code", "uptime_s")
    is_bare = pl.col("clock") == UPTIME
    repeated = is_bare & (~is_bare).any().over(same_line)
    for row in lines.filter(~repeated).iter_rows(named=True):
        clock, shift_us = row["clock"], 0
        if clock == YEARLESS and span and (stream := streams.get(row["stream"])):
            dated_us = with_year_us(row["start_us"], span, stream.options.tz)
            if dated_us is not None:
                clock, shift_us = DATED, dated_us - row["start_us"]
        host = row["node"] if row["has_host"] else hosts.get(row["gpu"]) or hosts.get(row["node"])
        label = {"xid": f"Xid {row['code']}", "sxid": f"SXid {row['code']}"}.get(row["kind"], "")
        text = f"Kernel log, {row['prefix'] or 'undated'} {label}".rstrip()
        if row["clock"] == YEARLESS:
            why = "year taken from the other inputs" if clock == DATED else "no year"
            text += f" ({why})"
        yield Symptom(
            node=host or row["node"],
            has_host=bool(host),
            gpu="" if row["kind"] == "sxid" else row["gpu"],
            kind=row["kind"],
            meaning=_line_meaning(row),
            clock=clock,
            start_us=row["start_us"] + shift_us,
            end_us=row["end_us"] + shift_us,
            stream=row["stream"],
            text=f"{text}: {row['message'][:200].rstrip('.')}.",
            records=row["lines"],
            code=row["code"] or None,
            is_logged=True,
            order=row["uptime_s"] or 0,
        )


def with_year_us(yearless_us: int, span: Span, zone_name: str | None) -> int | None:
    """The latest year that puts a local date within a month of `span`, if there is one."""
    local = _EPOCH + timedelta(microseconds=yearless_us)
    first_us, last_us = span[0] - _YEAR_SLACK_US, span[1] + _YEAR_SLACK_US
    first, last = (_EPOCH + timedelta(microseconds=us) for us in (first_us, last_us))
    for year in range(last.year, first.year - 1, -1):
        try:
            moment = local.replace(year=year, tzinfo=ZoneInfo(zone_name) if zone_name else UTC)
        except ValueError:  # 29 February
            continue
        if first <= moment <= last:
            return (moment - _EPOCH) // timedelta(microseconds=1)
    return None


def _line_meaning(row: Mapping[str, Any]) -> Meaning:
    if row["kind"] == "xid":
        return xids.xid_meaning(row["code"], says_fatal=row["says_fatal"])
    if row["kind"] == "sxid":
        return xids.sxid_meaning(says_fatal=row["says_fatal"])
    if row["kind"] == "pcie":
        return critical("a fatal PCIe error", xids.OFF_BUS.action) if row["says_fatal"] else _PCIE
    return xids.OFF_BUS


def telemetry_symptoms(stored: pl.DataFrame) -> Iterator[Symptom]:
    """`stored` has all the GPU_SIGNALS of its GPUs."""
    rows = with_epoch_us(stored).sort("gpu", "name", "time_us", "value")
    # Saved pages have no order, among themselves or against samples with a time.
    earlier = pl.when(pl.col("time_us") > 0).then("value").shift().over("gpu", "name")
    rows = rows.with_columns(earlier=earlier).with_columns(
        is_standing=pl.col("since_us").is_null() | (pl.col("time_us") == 0)
    )
    yield from _xid_changes(rows)
    yield from _rises(rows)
    yield from _silences(rows)
    for row in rows.filter(pl.col("name").is_in(list(_THROTTLES))).iter_rows(named=True):
        text = f"Mean readings: {row['detail']}." if row["detail"] else "Its clock events say so."
        symptom = _symptom(row, *_THROTTLES[row["name"]], text)
        yield symptom._replace(start_us=row["since_us"], records=int(row["value"]))


def _symptom(row: Mapping[str, Any], kind: str, meaning: Meaning, text: str) -> Symptom:
    return Symptom(
        node=row["node"],
        has_host=row["node"] != row["gpu"],
        gpu=row["gpu"],
        kind=kind,
        meaning=meaning,
        clock=DATED if row["time_us"] else UNDATED,
        start_us=row["time_us"],
        end_us=row["time_us"],
        stream=row["stream"],
        text=text,
        is_standing=row["is_standing"],
    )


def _xid_changes(rows: pl.DataFrame) -> Iterator[Symptom]:
    """The gauge keeps its code until another replaces it, so only a change is news."""
    has_changed = pl.col("value") != pl.col("earlier")
    is_counted = pl.col("name") == "recent_xid"
    has_appeared = ~pl.col("is_standing") & (pl.col("earlier").is_null() | is_counted)
    news = rows.filter(
        pl.col("name").str.ends_with("xid"), pl.col("value") > 0, has_changed | has_appeared
    )
    for row in news.iter_rows(named=True):
        code = int(row["value"])
        text = f"DCGM's latest Xid changed to {code}."
        yield _symptom(row, "xid", xids.xid_meaning(code), text)._replace(code=code)


def _rises(rows: pl.DataFrame) -> Iterator[Symptom]:
    # A counter that fell was reset, and has counted up from zero since.
    rise = pl.when(pl.col("value") >= pl.col("earlier")).then(pl.col("value") - pl.col("earlier"))
    rows = rows.filter(pl.col("name").is_in(list(_COUNTERS))).with_columns(
        rise=rise.otherwise("value"), bucket=pl.col("time_us") // _RATE_BUCKET_US
    )
    buckets = (
        rows.filter(pl.col("rise") > 0)
        .group_by("gpu", "name", "bucket", "is_standing", maintain_order=True)
        .agg(
            pl.col("node", "stream", "time_us", "earlier").first(),
            pl.col("rise").sum(),
            pl.col("value").last(),
            last_us=pl.col("time_us").last(),
        )
    )
    floors = {name: counter.floor for name, counter in _COUNTERS.items()}
    risen = buckets.filter(pl.col("rise") >= pl.col("name").replace_strict(floors, default=1))
    for row in risen.iter_rows(named=True):
        counter = _COUNTERS[row["name"]]
        if row["earlier"] is None:
            if not counter.is_state:
                continue
            text = f"{counter.words} stood at {row['value']:,.0f} when first sampled."
        elif row["is_standing"] and counter.floor > 1:
            continue  # over a gap, the rate is unknown
        else:
            text = f"{counter.words} went from {row['earlier']:,.0f} to {row['value']:,.0f}."
        yield _symptom(row, counter.kind, counter.meaning, text)._replace(end_us=row["last_us"])


def _silences(rows: pl.DataFrame) -> Iterator[Symptom]:
    heard = rows.filter(pl.col("name") == signals.HEARD).select("gpu", back_us="time_us")
    silences = (
        rows.filter(pl.col("name") == signals.SILENT)
        .group_by("gpu", "since_us", maintain_order=True)
        .agg(
            pl.col("node", "stream", "detail", "is_standing").first(),
            pl.col("time_us").max(),
            pl.col("value").sum(),
        )
        .filter(
            pl.col("value") >= _MIN_MISSED_SCRAPES,
            pl.col("time_us") - pl.col("since_us") >= _MIN_SILENCE_US,
        )
        .join_asof(
            heard,
            left_on="time_us",
            right_on="back_us",
            by="gpu",
            strategy="forward",
            check_sortedness=False,
        )
    )
    for row in silences.iter_rows(named=True):
        text = f"It missed {row['value']:,.0f} or more samples that {row['detail']} peers gave."
        # One that came back with no reboot may only have been missed by the exporter.
        is_brief = row["back_us"] is not None and (
            row["back_us"] - row["since_us"] <= signals.CONTEXT_US
        )
        meaning = _SILENT._replace(severity=Severity.WARNING) if is_brief else _SILENT
        yield _symptom(row, "silent", meaning._replace(is_echo=True), text)._replace(
            start_us=row["since_us"], end_us=row["since_us"], recovered_us=row["back_us"]
        )
