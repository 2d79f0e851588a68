"""`demo`: a simulated week goes into a store, and simulated jobs run into its service."""

import logging
import tempfile
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import click

from flopledger.app.service import run
from flopledger.app.service.settings import ServiceSettings
from flopledger.core.errors import FlopledgerError
from flopledger.core.options import Options
from flopledger.ingest.formats import line_formats
from flopledger.ingest.importer import import_paths
from flopledger.simulator.files import FolderWriter
from flopledger.simulator.fleet import SPARSE, fleet
from flopledger.simulator.history import History, Records
from flopledger.simulator.otlp import Collectors
from flopledger.simulator.sending import Sender, spans
from flopledger.simulator.showcase import LIVE, showcase
from flopledger.sql.connection import public_name
from flopledger.sql.store import open_store

_GPUS, _DAYS = 384, 7
_PRICES = {"provider-a": 2.90, "provider-b": 2.20}
_LIVE_PRICE = 2.50
_TICK_S = 3
# Traces and counters for a whole week would take minutes to analyse. The running jobs have them.
_PAST = replace(SPARSE, formats=("sacct", "events", "kernel_log", "inventory"), log_every=20)

log = logging.getLogger(__name__)


def demo(settings: ServiceSettings) -> None:
    settings.check()
    click.echo("Simulating a week on two providers.", err=True)
    _fill(settings.store)
    stopping = threading.Event()
    # The feed's last request would be retried aloud while the service stops.
    logging.getLogger("urllib3").setLevel(logging.ERROR)

    def begin(otlp_url: str) -> None:
        sender = Sender(otlp_url, settings.write_token)
        threading.Thread(target=_run_jobs, args=(sender, stopping), daemon=True).start()
        url = settings.public_url or settings.local_url(settings.dashboard_port)
        shown = url if settings.public_url or settings.dashboard_port else "the dashboard"
        log.info("demo: open %s. It fills as the week is analysed; Ctrl-C ends it", shown)

    run.serve(replace(settings, label="Simulated data"), line_formats(), begin, stopping)


def _fill(location: str) -> None:
    now_s = time.time() // 1
    week = fleet(0, _GPUS, _DAYS, now_s)
    ended = [one for one in week.runs if one.attempts[-1].end_s < now_s]
    with (
        open_store(location, create=True) as store,
        tempfile.TemporaryDirectory(prefix="flopledger-simulated-") as scratch,
    ):
        if not store.read_streams().is_empty():
            name = public_name(location)
            raise FlopledgerError(f"the store {name} is not empty, and would get simulated data")
        folder = Path(scratch)
        writer = FolderWriter(Records(replace(week, runs=ended), _PAST), folder / "week")
        writer.write(week.start_s, week.end_s)
        live = Records(showcase(now_s, length_s=1), replace(LIVE, formats=("inventory",)))
        FolderWriter(live, folder / "live").write(now_s - 1, now_s)
        (folder / "contracts.csv").write_text(_contracts(week))
        import_paths(store, [folder], Options(tz="UTC"))


def _contracts(week: History) -> str:
    start, end = (datetime.fromtimestamp(s, UTC).isoformat() for s in (week.start_s, week.end_s))
    rows = (
        f"{c.provider},{start},{end},{c.gpus},${_PRICES[c.provider]},99.5%"
        for c in (scheduler.cluster for scheduler in week.schedulers)
    )
    return "\n".join(["provider,start,end,gpus,price,sla", *rows, f",,,,${_LIVE_PRICE},", ""])


def _run_jobs(sender: Sender, stopping: threading.Event) -> None:
    """When the jobs end, after an hour or so, new ones begin."""
    try:
        while True:
            history = showcase(time.time())
            collectors = Collectors(history, LIVE)
            for span in spans(history.start_s, history.end_s, 3600, _TICK_S):
                if stopping.is_set():
                    return
                sender.send(collectors.requests(*span))
    except OSError as error:
        if not stopping.is_set():
            log.error("demo: the simulated jobs have stopped: %s", error)
