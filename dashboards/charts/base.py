"""What all charts share. Users' text is only ever a value, never a field or an expression."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime

from flopledger.dashboards.blocks import Chart, Row, Spec
from flopledger.dashboards.window import midnight

_MS_PER_S = 1000
_DAYS_TICKED_SINGLY = 15
_TICKS = {
    **dict.fromkeys(("milliseconds", "seconds"), "%H:%M:%S"),
    **dict.fromkeys(("minutes", "hours"), "%H:%M"),
    **dict.fromkeys(("date", "week", "month", "quarter"), "%b %d"),
    "year": "%Y",
}
_CONFIG = {
    "axis": {"labelFontSize": 11, "titleFontSize": 11, "titleFontWeight": 400, "titlePadding": 8},
    "legend": {"orient": "top", "title": None, "labelFontSize": 11, "offset": 4, "padding": 0},
    # Describing each of a thousand points takes longer than drawing it, and helps no reader.
    "mark": {"aria": False},
    "view": {"stroke": None},
}


def chart(*layers: Spec, height: int, **more: object) -> Chart:
    spec = {"layer": list(layers), "height": height, "config": _CONFIG, "background": "transparent"}
    return Chart(spec | more)


def layer(rows: Iterable[Row], mark: Spec, **encoding: object) -> Spec:
    values = [{name: _plain(value) for name, value in row.items()} for row in rows]
    return {"data": {"values": values}, "mark": mark, "encoding": encoding}


def _plain(value: object) -> object:
    if isinstance(value, date):
        return (value if isinstance(value, datetime) else midnight(value)).timestamp() * _MS_PER_S
    return None if isinstance(value, float) and not math.isfinite(value) else value


def time_axis(field: str, title: str = "Time (UTC)", span: Sequence[datetime] = ()) -> Spec:
    parts = ("year", "month", "date", "hours", "minutes", "seconds")
    edges = [dict(zip(parts, m.utctimetuple(), strict=False), utc=True) for m in span]
    limits = {"domain": edges} if edges else {}
    return {
        "field": field,
        "type": "temporal",
        "title": title,
        "scale": {"type": "utc", **limits},
        "axis": {"format": _TICKS, "grid": False, "labelOverlap": True, "labelSeparation": 12},
    }


def day_axis(field: str, days: int) -> Spec:
    """For `days` days in all. Fewer than a week of them would be ticked by the hour."""
    axis = time_axis(field, "Day (UTC)")
    axis["axis"] |= {"tickCount": "day"} if days < _DAYS_TICKED_SINGLY else {}
    return axis


def amount_axis(field: str, title: str | None, form: str = ",~r", **scale: object) -> Spec:
    return {
        "field": field,
        "type": "quantitative",
        "title": title,
        "scale": scale,
        "axis": {"format": form, "tickCount": 5},
    }


def name_axis(field: str, title: str | None = None, **axis: object) -> Spec:
    """In the order of the rows."""
    return {
        "field": field,
        "type": "nominal",
        "title": title,
        "sort": None,
        "axis": {"labelFlush": False, **axis},
    }


def colours(field: str, named: Mapping[str, str], *, has_legend: bool = True) -> Spec:
    scale = {"domain": list(map(str, named)), "range": list(named.values())}
    return {"field": field, "type": "nominal", "scale": scale, "legend": {} if has_legend else None}


def tips(**titles: str) -> list[Spec]:
    return [{"field": field, "type": "nominal", "title": title} for field, title in titles.items()]
