"""Controls whose state is the page's URL, so that every view can be shared."""

from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any

import streamlit as st

from flopledger.dashboards.window import Window, midnight

_ALL = "All"
_RANGES = {"Today": 1, "7 days": 7, "30 days": 30, "90 days": 90}
_SLIDER_STEPS = 500


def set_parameters(**values: str | list[str] | None) -> None:
    for name, value in values.items():
        if value:
            st.query_params[name] = value
        else:
            st.query_params.pop(name, None)


def bound(name: str, value: Any, save: Callable[[Any], None] | None = None) -> dict[str, Any]:
    """A widget's arguments. The URL is the truth: a link must win over what was last chosen."""
    key = f"control {name}"
    st.session_state[key] = value

    def on_change() -> None:
        chosen = st.session_state[key]
        if save:
            save(chosen)
        else:
            set_parameters(**{name: chosen})
        set_parameters(page=None)

    return {"key": key, "on_change": on_change}


def choice(label: str, name: str, options: Sequence[str]) -> str:
    """Among a few fixed words. The first is the default."""
    value = st.query_params.get(name)
    value = value if value in options else options[0]
    st.segmented_control(label, options, required=True, **bound(name, value))
    return str(value)


def pick(
    label: str, name: str, options: Sequence[str], placeholder: str, width: int = 240
) -> str | None:
    value = st.query_params.get(name) or None
    listed = [value, *options] if value and value not in options else options
    st.selectbox(
        label,
        listed,
        index=None,
        placeholder=placeholder,
        accept_new_options=True,
        width=width,
        **bound(name, value),
    )
    return value


def linked_window() -> Window:
    return Window.parse(st.query_params.get("from"), st.query_params.get("to"))


def _link_to(window: Window) -> None:
    set_parameters(**window.parameters)


def day_range() -> Window:
    """Whole UTC days. A link holds dates, so that it shows the same days whenever it is opened."""
    window, today = linked_window(), datetime.now(UTC).date()
    presets = {n: Window(midnight(today - timedelta(days - 1))) for n, days in _RANGES.items()}
    presets[_ALL] = Window()
    name = next((name for name, preset in presets.items() if preset == window), None)

    def save_dates(days: tuple[date, ...]) -> None:
        last = midnight(days[1] + timedelta(1)) if len(days) > 1 else None
        _link_to(Window(midnight(days[0]), last) if days else Window())

    st.segmented_control(
        "Range", list(presets), **bound("range", name, lambda n: _link_to(presets[n or _ALL]))
    )
    edges = (window.start, window.end and window.end - timedelta(microseconds=1))
    days = tuple(edge.date() for edge in edges if edge) if window.start else ()
    st.date_input(
        "Days (UTC)",
        min_value=date(1970, 1, 1),
        max_value=date(2100, 1, 1),
        format="YYYY-MM-DD",
        width=230,
        **bound("days", days, save_dates),
    )
    return window


def time_range(start: datetime | None, end: datetime | None) -> Window:
    """A part of one job's life. Left at either end, it stays open there."""
    window = linked_window()
    if not (start and end and end - start > timedelta(seconds=10)):
        return window
    step = timedelta(seconds=max((end - start).total_seconds() // _SLIDER_STEPS, 1))
    first = start.replace(microsecond=0)
    last = first + step * -((first - end) // step)  # rounded up to a whole step

    def save(chosen: tuple[datetime, datetime]) -> None:
        low, high = (moment.replace(tzinfo=UTC) for moment in chosen)
        if low >= high:
            _link_to(Window())
        else:
            _link_to(Window(low if low > first else None, high if high < last else None))

    value = tuple(min(max(m, first), last) for m in (window.start or first, window.end or last))
    st.slider(
        "Time range (UTC)",
        first,
        last,
        (first, last),
        step=step,
        format="MMM D, HH:mm" if end - start > timedelta(hours=1) else "HH:mm:ss",
        **bound("time", value, save),
    )
    return window
