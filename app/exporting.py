"""`report --html` and `report --finding`: what is to be passed on, drawn from a store's views."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import click

from flopledger.app.reporting import bring_up_to_date, import_with_warnings, nothing_read
from flopledger.core.errors import FlopledgerError
from flopledger.core.frames import US_PER_S
from flopledger.core.options import Options
from flopledger.dashboards.ticket import ticket
from flopledger.dashboards.views import Views, Window
from flopledger.dashboards.wording import printable
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.sql.connection import public_name
from flopledger.sql.store import open_store
from flopledger.sql.temporary import temporary_store


@contextmanager
def _views(paths: Sequence[Path], location: str, options: Options) -> Iterator[Views]:
    if paths:
        with temporary_store() as store:
            inputs = import_with_warnings(store, paths, options)
            if all(one.error or one.is_side_file for one in inputs):
                raise nothing_read(inputs)
            bring_up_to_date(store)
            yield Views(store)
        return
    with open_store(location) as store:
        if (views := Views(store)).is_empty():
            name = public_name(location)
            raise FlopledgerError(f"the store {name} is empty; `flopledger import PATH` fills it")
        yield views


def write_html(
    file: Path,
    paths: Sequence[Path],
    location: str,
    options: Options,
    window_us: tuple[int, int] | None,
    *,
    every_job: bool,
) -> None:
    from flopledger.dashboards.html_report import html_report

    edges = (
        datetime.fromtimestamp(us / US_PER_S, UTC) if 0 < us < LATEST_US else None
        for us in window_us or ()
    )
    with _views(paths, location, options) as views:
        job_id = None if paths else options.job
        page = html_report(views, job_id, Window(*edges), every_job=every_job)
    try:
        file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise FlopledgerError(f"cannot write {file}: {error.strerror}") from None
    click.echo(printable(f"Wrote {file}."), err=True)


def print_ticket(finding_id: str, paths: Sequence[Path], location: str, options: Options) -> None:
    with _views(paths, location, options) as views:
        click.echo(ticket(views, finding_id))
