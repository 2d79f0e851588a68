"""The dashboard port: the text report as a page, with a link to each job."""

import html
from urllib.parse import quote, urlsplit

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from flopledger.app.service.access import refuse_reader
from flopledger.app.service.reader import SharedStore
from flopledger.app.service.settings import ServiceSettings
from flopledger.core.errors import StoreError
from flopledger.core.results import ATTEMPTS, FINDINGS, GPUS, JOBS, LEDGER
from flopledger.dashboards.document import report_document
from flopledger.dashboards.terminal import render
from flopledger.sql.store import Store

_LATEST_JOBS = 200
_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
_PAGE = """<!doctype html><meta charset="utf-8"><meta http-equiv="refresh" content="30">
<meta name="color-scheme" content="light dark"><title>flopledger</title>
<body style="font-family: monospace; margin: 2em"><h1><a href="{home}">flopledger</a></h1>
<pre>{report}</pre><p>{links}</p></body>
"""


def page_app(shared: SharedStore, settings: ServiceSettings) -> Starlette:
    home = (settings.public_url or ".").rstrip("/") + "/"
    own_names = {"localhost", "127.0.0.1", "::1", settings.listen, urlsplit(home).hostname}

    def page(request: Request) -> Response:
        if refusal := refuse_reader(request, settings.read_token):
            return refusal
        # With no token, another site could read this by pointing its own name at loopback.
        if not settings.read_token and request.url.hostname not in own_names:
            return PlainTextResponse("Use localhost, or set --public-url to this address.\n", 403)
        try:
            with shared.turn() as store:
                text, job_ids = _report(store, request.query_params.get("job"))
        except StoreError:
            return PlainTextResponse("The store is away. Try again shortly.\n", 503)
        links = " · ".join(
            f'<a href="{html.escape(home)}?job={quote(job_id, safe="")}">{html.escape(job_id)}</a>'
            for job_id in job_ids
        )
        body = _PAGE.format(home=html.escape(home), report=html.escape(text), links=links)
        return HTMLResponse(body, headers=_HEADERS)

    return Starlette(routes=[Route("/", page)])


def _report(store: Store, job_id: str | None) -> tuple[str, list[str]]:
    latest = f"ORDER BY end DESC NULLS LAST, job_id LIMIT {_LATEST_JOBS}"
    jobs = (
        store.select(JOBS, "WHERE job_id = %(job)s", job=job_id)
        if job_id
        else store.select(JOBS, latest)
    )
    if jobs.is_empty():
        return (
            "There is no such job." if job_id else "No job yet. `flopledger doctor` says why.",
            [],
        )
    job_ids = jobs["job_id"].to_list()
    results = {
        view: store.select(view, "WHERE job_id IN %(ids)s", ids=job_ids)
        for view in (ATTEMPTS, LEDGER, FINDINGS)
    }
    paths = jobs["inputs"].explode().drop_nulls().unique()
    inputs = store.read_streams().join(paths.to_frame("path"), on="path").select("path", "format")
    document = report_document(inputs.to_dicts(), GPUS.empty(), {JOBS: jobs, **results})
    return render(document, width=100), [] if job_id else job_ids
