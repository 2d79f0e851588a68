"""Figures over time."""

from collections.abc import Sequence
from datetime import datetime

from flopledger.dashboards.blocks import Chart, Row, Spec
from flopledger.dashboards.charts.base import (
    amount_axis,
    chart,
    colours,
    day_axis,
    layer,
    time_axis,
    tips,
)
from flopledger.dashboards.markup import when
from flopledger.dashboards.palette import BLUE, ENTRY_COLOURS, GREY, ORANGE, RED, entry_colours

MARK_COLOURS = {"restart": GREY, "fault": RED, "finding": ORANGE}
_FEW_POINTS = 40
_LEAST_SPAN = 0.1


def line(
    rows: Sequence[Row],
    field: str,
    title: str,
    form: str = ",~r",
    *,
    marks: Sequence[Row] = (),
    span: Sequence[datetime] = (),
    colour: str = BLUE,
    height: int = 190,
) -> Chart:
    """Rows have a `time`, or else only a `step`. `low` and `high` make a band.

    A new `run` breaks the line. Each mark has a time, a kind from MARK_COLOURS and a text.
    """
    is_dated = rows[0].get("time") is not None
    x = time_axis("time", span=span) if is_dated else amount_axis("step", "Step", ",d", zero=False)
    if is_dated and not isinstance(rows[0]["time"], datetime):
        x = day_axis("time", (rows[-1]["time"] - rows[0]["time"]).days)
    keys = (field, "time", "step", "run", "low", "high")
    points = [{k: row[k] for k in keys if k in row} for row in rows]
    for point in points:
        moment = point.get("time")
        point["at"] = when(moment) if isinstance(moment, datetime) else str(moment or "")
    y = amount_axis(field, title, form, **_range(points, field, "%" in form))
    runs = {"field": "run", "type": "nominal"}
    tip = [{"field": field, "title": title, "format": ".1%" if "%" in form else ",.4~r"}]
    if is_dated:
        tip += tips(at="Time")
    if "step" in rows[0]:
        tip += tips(step="Step")
    layers: list[Spec] = []
    if "low" in rows[0]:
        band = {"type": "area", "color": colour, "opacity": 0.2, "clip": True}
        layers.append(
            layer(points, band, x=x, y=y | {"field": "low"}, y2={"field": "high"}, detail=runs)
        )
    dots = {"color": colour, "size": 24, "opacity": 1 if len(points) <= _FEW_POINTS else 0}
    mark = {"type": "line", "color": colour, "strokeWidth": 1.6, "point": dots}
    layers.append(layer(points, mark, x=x, y=y, detail=runs, tooltip=tip))
    if marks and is_dated:
        rule = {"type": "rule", "strokeDash": [4, 3], "strokeWidth": 2, "clip": True}
        kinds = colours("kind", MARK_COLOURS, has_legend=False)
        layers.append(layer(marks, rule, x=x, color=kinds, tooltip=tips(text="Event")))
    renderer = "svg" if len(points) <= _FEW_POINTS else "canvas"
    return chart(*layers, height=height, usermeta={"embedOptions": {"renderer": renderer}})


def _range(points: Sequence[Row], field: str, is_share: bool) -> Spec:
    """Wide enough that noise in a flat line does not pass for a change."""
    values = [p[k] for p in points for k in (field, "low", "high") if p.get(k) is not None]
    low, high = min(values, default=0), max(values, default=0)
    margin = max(_LEAST_SPAN * abs(high) - (high - low), 0) / 2
    top = min(high + margin, 1) if is_share and high <= 1 else high + margin
    return {"domain": [max(low - margin, min(low, 0)), top], "nice": True, "zero": False}


def daily_losses(rows: Sequence[Row], title: str, height: int = 190) -> Chart:
    """Each row has a day, an entry and an amount."""
    used = {row["entry"] for row in rows}
    order = list(ENTRY_COLOURS)
    return chart(
        layer(
            [row | {"order": order.index(row["entry"]), "at": str(row["day"])} for row in rows],
            {"type": "bar"},
            x=day_axis("day", (rows[-1]["day"] - rows[0]["day"]).days)
            | {"timeUnit": "utcyearmonthdate"},
            y=amount_axis("amount", title, "~s"),
            color=colours("entry", entry_colours(used), has_legend=False),
            order={"field": "order"},
            tooltip=[
                *tips(at="Day", entry="Entry"),
                {"field": "amount", "title": title, "format": ",.3~r"},
            ],
        ),
        height=height,
    )
