"""Draw blocks with Streamlit. No user's text goes through its Markdown."""

from collections.abc import Callable, Iterable
from itertools import count, groupby

import streamlit as st
from markupsafe import Markup

from flopledger.core.errors import FlopledgerError, StoreError
from flopledger.dashboards.blocks import Block, Chart, Columns, Command, Download
from flopledger.dashboards.markup import card, joined, tag
from flopledger.dashboards.views import Views

REFRESH_S = 10


def draw(blocks: Iterable[Block]) -> None:
    parts = (_copyable(block) if isinstance(block, Command) else block for block in blocks)
    for is_markup, run in groupby(parts, lambda block: isinstance(block, Markup)):
        if not is_markup:
            for block in run:
                _draw_one(block)
        elif markup := joined(run):
            st.html(str(tag("div", markup, css="fl-page")))


def _copyable(command: Command) -> Markup:
    """`st.code` would first load a highlighter for 300 languages, which takes a second."""
    button = tag("button", "Copy", type="button")
    return tag("div", tag("code", command.text), button, css="fl-copyable")


def _draw_one(block: Block) -> None:
    match block:
        case Chart(spec):
            st.vega_lite_chart(spec=spec, width="stretch")
        case Download(label, file_name, data):
            st.download_button(
                label, data, file_name, on_click="ignore", icon=":material/download:"
            )
        case Columns(columns, weights):
            for place, own in zip(
                st.columns(weights or len(columns), gap="medium"), columns, strict=True
            ):
                with place:
                    draw(own)


def draw_live(views: Views, blocks: Callable[[], Iterable[Block]], *, is_live: bool) -> None:
    """Redrawn by itself, which leaves the controls around it as they are."""
    drawings = count()

    def part() -> None:
        if next(drawings):
            views.forget()
        guarded(lambda: draw(blocks()))

    st.fragment(part, run_every=REFRESH_S if is_live else None)()


def guarded(work: Callable[[], None]) -> None:
    try:
        work()
    except StoreError as error:
        draw([card(f"The store gave no answer; try again shortly. It said: {error}", tone="bad")])
    except FlopledgerError as error:
        text = str(error)
        draw([card(f"{text[:1].upper()}{text[1:]}.", tone="warn")])
