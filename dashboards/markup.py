"""HTML for text, figures and tables. Whatever is not `Markup` already is escaped."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib import resources
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup, escape

from flopledger.dashboards.blocks import Row
from flopledger.dashboards.palette import DEFINITIONS, ENTRY_COLOURS
from flopledger.dashboards.wording import UNKNOWN, printable

NOTHING = Markup("")
_MAX_LINKS = 4
_STATE_TONES = {"RUNNING": "info", "COMPLETED": "good", "PENDING": "", "CANCELLED": ""}


def stylesheet() -> Markup:
    text = resources.files("flopledger.dashboards").joinpath("style.css").read_text("utf-8")
    return Markup(f"<style>{text}</style>")


def tag(name: str, /, *children: object, css: str = "", **attributes: object) -> Markup:
    named = {"class": css or None, **attributes}
    pairs = (
        f' {key}="{escape(printable(str(value)))}"'
        for key, value in named.items()
        if value is not None
    )
    return Markup(f"<{name}{''.join(pairs)}>") + joined(children) + Markup(f"</{name}>")


def joined(parts: Iterable[object], between: str = "") -> Markup:
    shown = (
        p if isinstance(p, Markup) else printable(str(p))
        for p in parts
        if p is not None and p is not False
    )
    return escape(between).join(part for part in shown if part)


def address(page: str, /, **parameters: object) -> str:
    """Relative, so that it holds behind a proxy with a path of its own."""
    query = urlencode({k: v for k, v in parameters.items() if v is not None}, doseq=True)
    return f"./{page}?{query}" if query else f"./{page}"


def link(text: object, page: str, /, **parameters: object) -> Markup:
    return tag("a", text, href=address(page, **parameters))


def job_link(job_id: str | None) -> Markup:
    if job_id is None:
        return NOTHING
    return tag("a", job_id, css="fl-name", href=address("job", job=job_id), title=job_id)


def node_links(hosts: Sequence[str]) -> Markup:
    links = [
        tag("a", host, css="fl-name", href=address("nodes", node=host))
        for host in hosts[:_MAX_LINKS]
    ]
    more = f"and {len(hosts) - _MAX_LINKS:,} more" if len(hosts) > _MAX_LINKS else None
    return joined([*links, more], ", ")


def title(text: object, *beside: object, below: object = None) -> Markup:
    return tag("header", tag("h1", text), *beside, css="fl-title") + (note(below) if below else "")


def heading(text: object, explanation: object = None) -> Markup:
    return tag("h2", text, css="fl-heading") + (note(explanation) if explanation else "")


def note(*text: object) -> Markup:
    return tag("p", *text, css="fl-note")


def with_code(text: str) -> Markup:
    parts = enumerate(text.split("`"))
    return joined(tag("code", part) if at % 2 else part for at, part in parts)


def card(*children: object, tone: str = "") -> Markup:
    return tag("section", *children, css=f"fl-card fl-{tone or 'plain'}")


def bullets(items: Iterable[object]) -> Markup:
    listed = [tag("li", item) for item in items]
    return tag("ul", *listed, css="fl-list") if listed else NOTHING


def chip(text: object, tone: str = "") -> Markup:
    """`tone` is good, info, warn, bad or blank."""
    return tag("span", text, css=f"fl-chip fl-{tone or 'plain'}")


def state_chip(state: str | None) -> Markup:
    if not state:
        return unknown("No input says how it ended.")
    return chip(state.replace("_", " ").lower(), _STATE_TONES.get(state, "bad"))


def defined(term: str, definition: str | None = None) -> Markup:
    definition = definition or DEFINITIONS.get(term)
    return tag("abbr", term, title=definition) if definition else joined([term])


def unknown(reason: str) -> Markup:
    return tag("abbr", UNKNOWN, css="fl-unknown", title=reason)


def known(value: Any, show: Callable[[Any], object], reason: str) -> object:
    return unknown(reason) if value is None else show(value)


def tile(label: str, value: object, detail: object = None, *, reason: str = "") -> Markup:
    """A headline figure. One that is None shows as unknown, above its `reason`."""
    is_known = value is not None
    return tag(
        "div",
        tag("div", defined(label), css="fl-label"),
        tag("div", value if is_known else UNKNOWN, css="fl-value" + " fl-unknown" * (not is_known)),
        tag("div", detail if is_known else reason, css="fl-detail"),
        css="fl-tile",
    )


def tiles(*each: Markup | None) -> Markup:
    return tag("div", *each, css="fl-tiles")


def facts(pairs: Iterable[tuple[str, object]], css: str = "fl-facts") -> Markup:
    rows = (tag("dt", defined(name)) + tag("dd", value) for name, value in pairs if value)
    return tag("dl", *rows, css=css)


def when(moment: datetime | None, *, zone: bool = True) -> str | None:
    """Without `zone` only under a heading that names it."""
    return f"{moment:%Y-%m-%d %H:%M}" + " UTC" * zone if moment else None


def swatch(colour: str) -> Markup:
    return tag("i", css="fl-swatch", style=f"background:{colour}")


def legend(colours: Mapping[str, str]) -> Markup:
    keys = (tag("span", swatch(colour), defined(str(name))) for name, colour in colours.items())
    return tag("div", *keys, css="fl-legend")


def share_bar(amounts: Mapping[str, float], colours: Mapping[str, str] = ENTRY_COLOURS) -> Markup:
    if not (total := sum(amounts.values())):
        return NOTHING
    parts = (
        tag(
            "i",
            style=f"background:{colour};width:{amounts[name] / total:.2%}",
            title=f"{name} {amounts[name] / total:.1%}",
        )
        for name, colour in colours.items()
        if amounts.get(name)
    )
    return tag("span", *parts, css="fl-bar")


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Row], object]
    css: str = ""
    """`number` aligns right, and `prose` may wrap."""
    sort_address: str | None = None
    sort_mark: str = ""


def text_column(heading: str, key: str, css: str = "") -> Column:
    return Column(heading, lambda row: row[key], css)


def time_column(heading: str, key: str) -> Column:
    return Column(f"{heading} (UTC)", lambda row: when(row[key], zone=False))


def figure_column(
    heading: str, key: str, show: Callable[[Any], object], reason: str = ""
) -> Column:
    """With no `reason`, a missing figure is one that does not apply."""

    def cell(row: Row) -> object:
        return known(row[key], show, reason) if reason or row[key] is not None else None

    return Column(heading, cell, "number")


def table(columns: Sequence[Column], rows: Sequence[Row], empty: str = "None.") -> Markup:
    if not rows:
        return note(with_code(empty))

    def header(column: Column) -> Markup:
        label = defined(column.title) + column.sort_mark
        label = tag("a", label, href=column.sort_address) if column.sort_address else label
        return tag("th", label, css=column.css)

    body = (tag("tr", *(tag("td", c.cell(row), css=c.css) for c in columns)) for row in rows)
    whole = tag("table", tag("thead", tag("tr", *map(header, columns))), tag("tbody", *body))
    return tag("div", whole, css="fl-table")
