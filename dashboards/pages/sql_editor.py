"""The SQL page."""

import re
from importlib import resources

import orjson
import streamlit as st

from flopledger.dashboards.blocks import Download, Row
from flopledger.dashboards.markup import Column, card, facts, note, table, title
from flopledger.dashboards.pages import controls
from flopledger.dashboards.pages.drawing import draw
from flopledger.dashboards.pages.site import Site
from flopledger.dashboards.spreadsheet import without_formulas
from flopledger.dashboards.views import Views
from flopledger.dashboards.wording import counted
from flopledger.sql.limits import QueryError
from flopledger.sql.read_only import text_parameters

_FIRST_QUERY = """SELECT job_id, state, gpus, gpu_hours, goodput, mfu
FROM jobs
ORDER BY gpu_hours DESC
LIMIT 20"""
_PARAMETER = re.compile(r"\{\s*([A-Za-z]\w*)\s*:\s*\w[\w()]*\s*\}")
_MAX_SHOWN = 200
_MAX_CELL = 300
_FORMAT = "JSONCompact"


def _worked_queries() -> dict[str, str]:
    files = sorted(resources.files("flopledger.queries").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".sql").replace("_", " "): file.read_text("utf-8")
        for file in files
        if file.name.endswith(".sql")
    }


def sql_page(site: Site, views: Views) -> None:
    draw([title("SQL", below="ClickHouse SQL over the views. It can only read.")])
    editor, reference = st.columns((7, 3), gap="medium")
    query = st.query_params.get("query") or _FIRST_QUERY
    with reference:
        _columns_of_a_view(views)
    with editor:
        worked = _worked_queries()
        name = next((name for name, text in worked.items() if text == query), None)
        load = controls.bound(
            "worked", name, lambda n: controls.set_parameters(query=worked.get(n))
        )
        st.selectbox("Worked queries", list(worked), index=None, placeholder="Choose one", **load)
        st.text_area("Query", height=230, **controls.bound("query", query))
        with st.container(horizontal=True, vertical_alignment="bottom"):
            st.button("Run", type="primary")
            values = {}
            for key in dict.fromkeys(_PARAMETER.findall(query)):
                values[key] = st.query_params.get(f"param_{key}", "")
                st.text_input(f"`{key}`", width=200, **controls.bound(f"param_{key}", values[key]))
        if missing := [key for key, value in values.items() if not value]:
            draw([note(f"Give a value for {' and '.join(missing)}.")])
        else:
            _answer(site, query, text_parameters(query, values))


def _columns_of_a_view(views: Views) -> None:
    columns = views.rows(
        "SELECT table, name, comment FROM system.columns WHERE database = currentDatabase() "
        "AND table IN "
        "(SELECT name FROM system.tables WHERE database = currentDatabase() AND engine = 'View') "
        "ORDER BY table, position"
    )
    names = list(dict.fromkeys(column["table"] for column in columns))
    view = st.query_params.get("view") if st.query_params.get("view") in names else "jobs"
    st.selectbox("Columns of", names, **controls.bound("view", view))
    meanings = ((one["name"], one["comment"]) for one in columns if one["table"] == view)
    with st.container(height=620):
        draw([facts(meanings, "fl-stacked")])


def _answer(site: Site, query: str, parameters: dict[str, str]) -> None:
    reader = site.reader()
    try:
        answer = reader.run(query, _FORMAT, parameters)
    except QueryError as error:
        draw([card(str(error)[:1000], tone="bad")])
        return
    if answer.output_format != _FORMAT:
        draw(
            [card("Leave out FORMAT: the answer is a table, and can be saved as CSV.", tone="warn")]
        )
        return
    result = orjson.loads(answer.body)
    rows = [{"cells": cells} for cells in result["data"][:_MAX_SHOWN]]
    shown = f", of which the first {_MAX_SHOWN} are shown" * (result["rows"] > _MAX_SHOWN)
    draw(
        [
            note(f"{counted(result['rows'], 'row')}{shown}."),
            Download(
                "Download CSV",
                "query.csv",
                lambda: without_formulas(reader.run(query, "CSVWithNames", parameters).body),
            ),
            table([_column(at, one) for at, one in enumerate(result["meta"])], rows, ""),
        ]
    )


def _column(at: int, described: Row) -> Column:
    def cell(row: Row) -> str:
        value = row["cells"][at]
        if isinstance(value, float):
            return f"{value:.10g}"
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
        return text[:_MAX_CELL] + "…" * (len(text) > _MAX_CELL)

    is_number = re.match(r"(Nullable\()?(U?Int|Float|Decimal)", described["type"])
    return Column(described["name"], cell, "number" if is_number else "")
