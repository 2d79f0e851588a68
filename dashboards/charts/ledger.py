"""Where the hours went."""

from collections.abc import Mapping, Sequence

from flopledger.core.results import Entry
from flopledger.dashboards.blocks import Chart, Row
from flopledger.dashboards.charts.base import (
    amount_axis,
    chart,
    colours,
    layer,
    name_axis,
    time_axis,
    tips,
)
from flopledger.dashboards.markup import when
from flopledger.dashboards.palette import DEFINITIONS, ENTRY_COLOURS, GREY, entry_colours
from flopledger.dashboards.wording import UNKNOWN, amount, percent

_BAR_PX = 27
_AXIS_PX = 45
_ROOM_FOR_LABELS = 1.28
_NO_EVIDENCE = f"{UNKNOWN}: no input shows what the GPUs were doing"


def waterfall(gpu_hours: Mapping[str, float]) -> Chart:
    """From allocated down to productive, the largest loss first."""
    left = total = sum(gpu_hours.values())
    bars = [_bar("allocated", 0, total, total, GREY, DEFINITIONS["GPU-hours"])]
    losses = [entry for entry in gpu_hours if entry != Entry.PRODUCTIVE and gpu_hours[entry]]
    for entry in [*sorted(losses, key=lambda entry: -gpu_hours[entry]), Entry.PRODUCTIVE.value]:
        low = max(left - gpu_hours.get(entry, 0), 0)
        bars.append(_bar(entry, low, left, total, ENTRY_COLOURS[entry], DEFINITIONS[entry]))
        left = low
    if losses == [Entry.UNKNOWN] and not gpu_hours.get(Entry.PRODUCTIVE):
        bars[-1]["label"] = _NO_EVIDENCE
    return _ranges(bars, total)


def funnel(stages: Sequence[tuple[str, float | None, str, str]]) -> Chart:
    """Each stage has a name, GPU-hours, a colour and a definition."""
    total = max(hours or 0 for _, hours, _, _ in stages)
    return _ranges([_bar(name, 0, hours, total, *rest) for name, hours, *rest in stages], total)


def _bar(name: str, low: float, high: float | None, total: float, colour: str, meaning: str) -> Row:
    if high is None:
        return _bar(name, low, low, total, colour, meaning) | {"label": _NO_EVIDENCE}
    label = f"{amount(high - low)} · {percent((high - low) / total if total else 0)}"
    return {
        "name": name,
        "low": low,
        "high": high,
        "colour": colour,
        "label": label,
        "meaning": meaning,
    }


def _ranges(bars: Sequence[Row], total: float) -> Chart:
    y = name_axis("name", ticks=False, domain=False)
    x = amount_axis("low", "GPU-hours", "~s", domain=[0, total * _ROOM_FOR_LABELS], nice=False)
    if total < 1000:
        x["axis"]["format"] = "~r"
    return chart(
        layer(
            bars,
            {"type": "bar", "cornerRadius": 2, "height": {"band": 0.8}},
            y=y,
            x=x,
            x2={"field": "high"},
            color={"field": "colour", "type": "nominal", "scale": None},
            tooltip=tips(name="Entry", label="GPU-hours", meaning="Time spent"),
        ),
        layer(
            bars,
            {"type": "text", "align": "left", "dx": 6, "color": "currentColor", "fontSize": 11},
            y=y,
            x=x | {"field": "high"},
            text={"field": "label"},
        ),
        height=_BAR_PX * len(bars) + _AXIS_PX,
    )


def timeline(periods: Sequence[Row], attempts: int) -> Chart:
    """Each row has an attempt, an entry, a start, an end, and the share of the GPUs from `low`."""
    rows: list[Row] = [
        row | {"lane": f"attempt {row['attempt']}", "since": when(row["start"])} for row in periods
    ]
    used = {row["entry"] for row in rows}
    lanes = sorted({row["attempt"] for row in rows})
    for row in rows:
        top = lanes.index(row["attempt"])
        row |= {"top": top + 0.1 + 0.8 * row["low"], "bottom": top + 0.1 + 0.8 * row["high"]}
    step = max(len(lanes) // 10, 1)
    y = amount_axis("top", "Attempt", domain=[0, len(lanes)], reverse=True, nice=False)
    y["axis"] = {
        "values": [at + 0.5 for at in range(0, len(lanes), step)],
        "labelExpr": f"{lanes}[floor(datum.value)]",
        "grid": False,
        "ticks": False,
    }
    return chart(
        layer(
            rows,
            {"type": "rect"},
            x=time_axis("start"),
            x2={"field": "end"},
            y=y,
            y2={"field": "bottom"},
            color=colours("entry", entry_colours(used)),
            tooltip=tips(entry="Entry", lane="In", since="From"),
        ),
        height=min(34 * attempts, 260) + 2 * _AXIS_PX,
    )
