"""What GPUs cost, and how many are paid for: a table with a row for each price or contract."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import CONTRACT_ROWS
from flopledger.core.frames import Frames
from flopledger.ingest.parsing import tables
from flopledger.ingest.parsing.job_labels import MAX_GPUS
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount, count, is_blank
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source

_SPELLINGS = {
    "from": "start",
    "start_date": "start",
    "valid_from": "start",
    "to": "end",
    "until": "end",
    "end_date": "end",
    "valid_to": "end",
    "price_per_gpu_hour": "price",
    "name": "contract",
}
_POOL = ("provider", "cluster", "gpu_model")
_BARE_DATE = re.compile(r"(?!\d+$)[^:]+")
_SERIAL_DAY = re.compile(r"[1-9]\d{0,7}([.,]\d*)?")
_CURRENCY_SIGN = re.compile(r"[$€£¥]")
_MAX_PRICE = 10**7
_MAX_GPUS_PER_NODE = 1024


def _key(cell: str) -> str:
    name = tables.column_name(cell)
    return _SPELLINGS.get(name, name)


def _is_contract_table(cells: list[str]) -> bool:
    keys = set(map(_key, cells))
    says_what_for = not keys.isdisjoint((*_POOL, "start"))
    return "price" in keys and says_what_for and keys.isdisjoint(("job", "jobid", "job_id"))


def recognises(source: Source) -> bool:
    return tables.find_header(source, _is_contract_table) is not None


def read(reading: Reading) -> Frames:
    """One bad row refuses the file: without it, an older price would silently take its place."""
    layout = tables.find_header(reading.source, _is_contract_table)
    assert layout
    keys = list(map(_key, layout.names))
    rows = []
    for line, cells in tables.rows(reading, layout):
        if cells[0].lower() in ("total", "sum"):
            continue
        fields = {key: cell for key, cell in zip(keys, cells, strict=True) if not is_blank(cell)}
        try:
            rows.append(_contract(fields, reading.times) | {"line": line})
        except InputError as error:
            raise InputError(str(error), line) from None
    if reading.skipped:
        raise InputError(reading.warnings()[0].removeprefix("skipped "))
    reading.records = len(rows)
    reading.require_records("prices")
    if len(currencies := {str(row["currency"]) for row in rows if row["currency"]}) > 1:
        raise InputError(f"its prices are in {' and '.join(sorted(currencies))}; use one currency")
    _close_periods(rows)
    return {CONTRACT_ROWS: CONTRACT_ROWS.from_rows(rows)}


def _contract(fields: Mapping[str, str], times: TimeReader) -> Fact:
    if "price" not in fields:
        raise InputError("the row has no price")
    sign = _CURRENCY_SIGN.search(fields["price"])
    row: dict[str, Any] = {name: fields.get(name, "") for name in (*_POOL, "contract")}
    row["price"] = amount(_CURRENCY_SIGN.sub("", fields["price"]), "price", _MAX_PRICE)
    row["currency"] = fields.get("currency", "").upper() or (sign[0] if sign else None)
    for name, most in (("gpus", MAX_GPUS), ("gpus_per_node", _MAX_GPUS_PER_NODE)):
        row[name] = (count(fields[name], name, most) or None) if name in fields else None
    if "sla" in fields:
        share = amount(fields["sla"].removesuffix("%"), "sla", 100)
        row["sla"] = share / 100 if share > 1 or fields["sla"].endswith("%") else share
    for name in ("start", "end"):
        text = fields.get(name, "")
        if _SERIAL_DAY.fullmatch(text):
            raise InputError(f"{text!r} is no date; a spreadsheet may have made it a number")
        is_date = bool(_BARE_DATE.fullmatch(text))
        row[name] = times.epoch_us(f"{text} 00:00:00" if is_date else text) if text else None
        if is_date and name == "end":
            # Counted on the calendar, since a day need not have 24 hours.
            day = _calendar_day(text, times.date_order) + timedelta(days=1)
            row["end_of_day"] = times.epoch_us(f"{day:%Y-%m-%d} 00:00:00")
    if row["gpus"] and row["start"] is None:
        raise InputError("a row with gpus is a contract, and needs a start")
    if None not in (row["start"], row["end"]) and row.get("end_of_day", row["end"]) <= row["start"]:
        raise InputError(f"the end {fields['end']!r} is not after the start {fields['start']!r}")
    return row


def _calendar_day(text: str, date_order: str | None) -> datetime:
    return datetime(1970, 1, 1) + timedelta(  # noqa: DTZ001
        microseconds=TimeReader(None, date_order).epoch_us(f"{text} 00:00:00")
    )


def _close_periods(rows: list[Fact]) -> None:
    """An end with no time includes that day, unless the next row for those GPUs starts on it."""
    starts = {(*(row[name].lower() for name in _POOL), row["start"]) for row in rows}
    for row in rows:
        is_followed = (*(row[name].lower() for name in _POOL), row["end"]) in starts
        if "end_of_day" in row and (row["start"] == row["end"] or not is_followed):
            row["end"] = row["end_of_day"]


FORMAT = Format("contract_table", recognises, read, is_side_file=True, replaces_earlier=True)
