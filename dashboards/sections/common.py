"""Reasons, columns and limits that several sections share."""

from collections.abc import Sequence

from flopledger.dashboards.blocks import Row
from flopledger.dashboards.markup import Column, unknown

NO_PRICE = "No price: pass --price, or import contracts."
NO_EVIDENCE = "No input shows what the GPUs were doing."
NO_SIZE = "No input gives both its GPUs and its times."
# Of a table that can be downloaded.
MAX_SHOWN_ROWS, MAX_EXPORTED_ROWS = 30, 100_000


def label_column(key: str) -> Column:
    """Such as the provider or the team."""
    name = key.replace("gpu_", "GPU ")
    reason = f"No input names the {name}: `flopledger annotate` can."
    return Column(name[0].upper() + name[1:], lambda row: row[key] or unknown(reason))


def rest_is_in_csv(rows: Sequence[Row]) -> str | None:
    if len(rows) <= MAX_SHOWN_ROWS:
        return None
    return f"The first {MAX_SHOWN_ROWS} of {len(rows):,}; the CSV has all."
