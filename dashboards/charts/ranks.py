"""Ranks, hosts, racks or stages by time."""

from collections.abc import Sequence

from flopledger.dashboards.blocks import Chart, Row
from flopledger.dashboards.charts.base import amount_axis, chart, layer, name_axis, time_axis, tips
from flopledger.dashboards.palette import BLUE, ORANGE, RED

_ROW_PX = 15
_FEW_ROWS = 12
_NEUTRAL = "rgba(143,149,158,0.16)"
# Below this, a map of mere noise would look like a fault.
_LEAST_TOP = 0.1


def heat_map(cells: Sequence[Row], field: str, title: str) -> Chart:
    """Each cell has a label, a bucket, a start, an end and `field`. Rows keep their order."""
    labels = len({cell["label"] for cell in cells})
    is_dated = all(cell["start"] and cell["end"] for cell in cells)
    if is_dated:
        x, x2 = time_axis("start"), "end"
    else:
        x, x2 = amount_axis("bucket", "Stretch of steps, in order", "d", nice=False), "next"
    top = max(_LEAST_TOP, *(cell[field] or 0 for cell in cells))
    shades = [_NEUTRAL, ORANGE, RED] if field == "excess" else [_NEUTRAL, "#56B4E9", BLUE]
    colour = {
        "field": field,
        "type": "quantitative",
        "scale": {
            "domain": [0, top / 2, top],
            "range": shades,
            "clamp": True,
            "interpolate": "rgb",
        },
        "legend": {"title": title, "format": ".0%", "gradientLength": 220, "titleLimit": 400},
    }
    keys = ("label", "bucket", "start", "end", field)
    return chart(
        layer(
            [{key: cell[key] for key in keys} | {"next": cell["bucket"] + 1} for cell in cells],
            {"type": "rect", "height": {"band": 0.92}},
            x=x,
            x2={"field": x2},
            y=name_axis("label", labelLimit=300, labelOverlap=False, ticks=False, domain=False),
            color=colour,
            tooltip=[*tips(label="Who"), {"field": field, "title": title, "format": ".1%"}],
        ),
        height=labels * _ROW_PX * (2 if labels < _FEW_ROWS else 1) + 110,
    )
