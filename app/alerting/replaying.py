"""`alerts replay`: what the rules would have sent."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from flopledger.alerts.notice import Notice
from flopledger.alerts.replay import replay
from flopledger.alerts.rules.own import LIMITS
from flopledger.alerts.settings import AlertSettings
from flopledger.alerts.wording import clock, rfc3339
from flopledger.app.importing import bring_up_to_date, import_with_warnings
from flopledger.app.printing import print_json
from flopledger.core.errors import FlopledgerError
from flopledger.core.options import Options
from flopledger.dashboards.wording import counted, printable
from flopledger.sql.connection import connect
from flopledger.sql.publishing import PATIENCE_STATE, write_state
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store, open_store

_INTERVAL_S = 15


@contextmanager
def history(
    location: str, paths: Sequence[Path], options: Options, settings: AlertSettings
) -> Iterator[str]:
    """The store to replay: the one named, or else one that holds only these files."""
    if not paths:
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="flopledger-") as folder:
        with open_store(folder, create=True) as store:
            if all(one.error for one in import_with_warnings(store, paths, options)):
                raise FlopledgerError("none of the inputs could be read")
            write_state(store, PATIENCE_STATE, settings.patience.to_json())
            bring_up_to_date(store)
        yield folder


def show_replay(
    location: str,
    settings: AlertSettings,
    span_us: tuple[int, int],
    public_url: str,
    *,
    as_json: bool,
) -> None:
    with connect(location, create=False) as client:
        reader = Reader(client, LIMITS)
        result = replay(Store(client), reader, settings, *span_us, _INTERVAL_S, public_url)
    for note in result.notes:
        click.echo(printable(f"note: {note}"), err=True)
    if as_json:
        print_json({"notifications": [_as_json(*one) for one in result.sent]})
        return
    for notice, receivers in result.sent:
        to = f" (to {', '.join(receivers)})" if receivers else ""
        line = (
            f"{clock(notice.time_us)}  {notice.kind:8}  {notice.severity:8}  {notice.headline}{to}"
        )
        click.echo(printable(line))
    pages = Counter(notice.alertname for notice, _ in result.sent if notice.kind == "opened")
    by_rule = ", ".join(f"{count:,} {name}" for name, count in pages.most_common())
    click.echo(f"{counted(pages.total(), 'page')}{f': {by_rule}' if pages else ''}.")


def _as_json(notice: Notice, receivers: list[str]) -> dict[str, Any]:
    return {
        "time": rfc3339(notice.time_us),
        "kind": notice.kind,
        "status": notice.status,
        "receivers": receivers,
        "labels": notice.labels,
        "annotations": notice.annotations,
    }
