"""From the agent's settings to its running sources."""

import logging
import os
import shutil
import signal
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from flopledger.core.options import Options
from flopledger.ingest.agent import loop
from flopledger.ingest.agent.delivery import Delivery
from flopledger.ingest.agent.dumps import Dumps
from flopledger.ingest.agent.logs import Logs
from flopledger.ingest.agent.prometheus import Prometheus
from flopledger.ingest.agent.slurm import SlurmJobs
from flopledger.ingest.agent.slurm_nodes import SlurmNodes, SlurmPlaces
from flopledger.ingest.agent.stalls import Stalls
from flopledger.ingest.agent.state import AgentError, State, open_state
from flopledger.ingest.importer import Input, import_paths
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.remote import RemoteFacts

_log = logging.getLogger("flopledger.ingest.agent")


@dataclass(frozen=True)
class Settings:
    """One field for each flag of the same name."""

    endpoint: str
    write_token: str | None = field(repr=False)
    slurm: bool | None
    kubernetes: bool | None
    tenant: bool
    backfill_days: float
    kubeconfig: Path | None
    namespace: str | None
    kubernetes_cluster: str
    watch: tuple[str, ...]
    follow: tuple[str, ...]
    tz: str | None
    ncclras: str | None
    prometheus: str | None = field(repr=False)
    prometheus_token: str | None = field(repr=False)
    prometheus_selector: str | None
    prometheus_backfill_hours: float
    prometheus_delay_s: float
    state_dir: Path
    poll_interval_s: float
    once: bool


def run(settings: Settings) -> None:
    TimeReader(settings.tz)  # a bad zone is refused now, and not at the first log
    logging.basicConfig(format="%(asctime)s %(message)s")
    _log.setLevel(logging.INFO)
    with open_state(settings.state_dir) as state:
        sources = _sources(settings, state)
        if not sources:
            raise click.UsageError(
                "nothing to read: sacct is not on PATH, and none of --kubernetes, --prometheus, "
                "--follow, --watch or --ncclras was given"
            )
        pollers = [*sources, Delivery(state, settings.endpoint, _stripped(settings.write_token))]
        if settings.once:
            if faults := loop.run_once(pollers):
                raise AgentError("\n".join([*faults, f"What was read is kept in {state.folder}."]))
            return
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        _log.info("reading %s", ", ".join(source.name for source in sources))
        loop.run_until(stop, pollers, settings.poll_interval_s)


def _stripped(token: str | None) -> str | None:
    """A secret made from a file often ends in a newline."""
    return token.strip() if token else None


def _sources(settings: Settings, state: State) -> list[loop.Poller]:
    sources: list[loop.Poller] = []
    token = _stripped(settings.write_token)

    def import_files(paths: Sequence[Path], options: Options) -> list[Input]:
        service = RemoteFacts(settings.endpoint, token, os.environ.get("REQUESTS_CA_BUNDLE"))
        return import_paths(service, paths, options)

    placing: dict[str, Any] = {}
    is_implied = settings.kubernetes is None and bool(settings.kubeconfig or settings.namespace)
    if settings.kubernetes or is_implied:
        from flopledger.ingest.agent.kubernetes import Kubernetes
        from flopledger.ingest.agent.kubernetes_api import Api

        api = Api(settings.kubeconfig, settings.namespace)
        sources.append(kubernetes := Kubernetes(state, api, settings.kubernetes_cluster))
        placing["find_host"] = kubernetes.machine_under
    own_jobs = None
    if settings.slurm or (settings.slurm is None and shutil.which("sacct")):
        uid = os.getuid() if settings.tenant else None
        jobs = SlurmJobs(state, settings.backfill_days, uid, **placing)
        sources += [jobs, SlurmNodes(state, **placing), SlurmPlaces(state)]
        own_jobs = jobs if settings.tenant else None
    if settings.follow or own_jobs:
        sources.append(
            Logs(state, settings.follow, own_jobs.logs if own_jobs else dict, settings.tz)
        )
    if settings.prometheus:
        sources.append(
            Prometheus(
                state,
                settings.prometheus,
                _stripped(settings.prometheus_token),
                settings.prometheus_selector,
                settings.prometheus_backfill_hours,
                settings.prometheus_delay_s,
            )
        )
    if settings.watch:
        sources.append(Dumps(state, settings.watch, import_files, settings.tz))
    if settings.ncclras:
        sources.append(
            Stalls(state, settings.endpoint, token, settings.ncclras, import_files, settings.tz)
        )
    return sources
