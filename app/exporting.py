"""`report --html` and `report --finding`: what is to be passed on, drawn from a store's views."""

from datetime import UTC, datetime
from pathlib import Path

import click

from flopledger.core.errors import FlopledgerError
from flopledger.core.frames import US_PER_S
from flopledger.dashboards.text.ticket import ticket
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import printable
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.sql.store import Store


def write_html(
    store: Store,
    file: Path,
    job_id: str | None,
    window_us: tuple[int, int] | None,
    *,
    every_job: bool,
) -> None:
    from flopledger.dashboards.html_report import html_report

    edges = (
        datetime.fromtimestamp(us / US_PER_S, UTC) if 0 < us < LATEST_US else None
        for us in window_us or ()
    )
    page = html_report(Views(store), job_id, Window(*edges), every_job=every_job)
    try:
        file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise FlopledgerError(f"cannot write {file}: {error.strerror}") from None
    click.echo(printable(f"Wrote {file}."), err=True)


def print_ticket(store: Store, finding_id: str) -> None:
    click.echo(ticket(Views(store), finding_id))
