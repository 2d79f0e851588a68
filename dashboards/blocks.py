"""The parts of a page, apart from how they are drawn: by Streamlit, or into one HTML file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

Row = dict[str, Any]
Spec = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    spec: Spec


@dataclass(frozen=True)
class Command:
    """A line to copy."""

    text: str


@dataclass(frozen=True)
class Download:
    label: str
    file_name: str
    data: bytes | Callable[[], bytes]
    """A function is called only when the file is asked for."""


@dataclass(frozen=True)
class Columns:
    columns: Sequence[Iterable["Block"]]
    weights: Sequence[int] | None = None


Block = Markup | Chart | Command | Download | Columns
