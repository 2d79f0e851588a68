"""A few things set side by side."""

from collections.abc import Sequence
from itertools import cycle

from flopledger.dashboards.blocks import Chart, Row
from flopledger.dashboards.charts.base import amount_axis, chart, colours, layer, name_axis, tips
from flopledger.dashboards.palette import BLUE, SERIES

_ROW_PX = 30


def intervals(rows: Sequence[Row], title: str) -> Chart:
    """Each row has a name, a `low`, and a `value` and `high` unless there is only a lower bound."""
    y = name_axis("name", ticks=False, domain=False, labelLimit=240)
    x = amount_axis("low", title, "~s", type="log")
    x["axis"]["labelOverlap"] = True
    tip = tips(name="Of", text=title)
    bounded = [row for row in rows if row["high"]]
    open_ended = [row for row in rows if not row["high"]]
    dot = {"type": "point", "filled": True, "size": 80, "color": BLUE, "opacity": 1}
    rule = {"type": "rule", "color": BLUE, "strokeWidth": 2}
    layers = [
        layer(bounded, rule, y=y, x=x, x2={"field": "high"}),
        layer(bounded, dot, y=y, x=x | {"field": "value"}, tooltip=tip),
        layer(open_ended, dot | {"shape": "triangle-right"}, y=y, x=x, tooltip=tip),
    ]
    return chart(*(one for one in layers if one["data"]["values"]), height=_ROW_PX * len(rows) + 70)


def scaling(rows: Sequence[Row]) -> Chart:
    """Each row has a `work`, its `gpus`, and the median `tflops` of its `runs`."""
    works = dict(zip(dict.fromkeys(row["work"] for row in rows), cycle(SERIES)))
    colour = colours("work", works) | {"legend": {"labelLimit": 420, "columns": 2}}
    return chart(
        layer(
            rows,
            {"type": "line", "point": {"size": 60}},
            x=amount_axis("gpus", "GPUs", ",d", type="log", base=2),
            y=amount_axis("tflops", "Model TFLOP/s a GPU"),
            color=colour,
            tooltip=[
                *tips(work="Work", gpus="GPUs", runs="Runs"),
                {"field": "tflops", "title": "TFLOP/s a GPU", "format": ".1f"},
            ],
        ),
        height=320,
    )
