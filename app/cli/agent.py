"""`flopledger agent`."""

import os
import shlex
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from flopledger.app.cli.settings import config_flag, setting


def _default_state_dir() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state_home) / "flopledger-agent"


def _url(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    try:
        if text is None or (urlsplit(text).scheme in ("http", "https") and urlsplit(text).hostname):
            return text and text.rstrip("/")
    except ValueError:
        pass
    raise click.BadParameter("it must be a URL that starts with http:// or https://")


def _command(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    try:
        return text if shlex.split(text or "") else None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command(short_help="Send Slurm's or Kubernetes' jobs to the service.")
@setting(
    "--endpoint",
    default="http://127.0.0.1:4318",
    metavar="URL",
    callback=_url,
    help="The service's OTLP/HTTP address.",
)
@setting("--write-token", metavar="TOKEN", help="Its write token. Prefer $FLOPLEDGER_WRITE_TOKEN.")
@setting(
    "--slurm/--no-slurm",
    default=None,
    show_default=False,
    help="Read Slurm's jobs and nodes. [default: where sacct is on PATH]",
)
@setting(
    "--kubernetes/--no-kubernetes",
    default=None,
    show_default=False,
    help="Read Kubernetes' jobs and nodes. [default: with --kubeconfig or --namespace]",
)
@setting("--tenant", is_flag=True, help="Read only your own Slurm jobs, and follow their logs.")
@setting(
    "--backfill-days",
    type=click.FloatRange(0, 3650),
    default=30,
    metavar="N",
    help="The days of Slurm's history to send.",
)
@setting(
    "--kubeconfig",
    type=click.Path(dir_okay=False, exists=True, path_type=Path),
    help="How to reach Kubernetes. [default: the pod's own account, $KUBECONFIG or ~/.kube/config]",
)
@setting("--namespace", metavar="NAME", help="Read only this Kubernetes namespace.")
@setting(
    "--kubernetes-cluster",
    metavar="NAME",
    default="kubernetes",
    help="The cluster's name, for Kubernetes' jobs.",
)
@setting(
    "--watch",
    multiple=True,
    metavar="FOLDER",
    help="Import dumps and RAS snapshots from this folder or pattern. May repeat.",
)
@setting(
    "--follow", multiple=True, metavar="PATTERN", help="Follow these trainer logs. May repeat."
)
@setting("--tz", metavar="ZONE", help="The zone of the times in logs and snapshots.")
@setting(
    "--ncclras",
    metavar="COMMAND",
    callback=_command,
    help="Snapshot stalled jobs with this, as in 'ssh {host} ncclras -f json'.",
)
@setting(
    "--prometheus", metavar="URL", callback=_url, help="Read GPU series from this Prometheus API."
)
@setting(
    "--prometheus-token",
    metavar="TOKEN",
    help="Its bearer token. Prefer $FLOPLEDGER_PROMETHEUS_TOKEN.",
)
@setting(
    "--prometheus-selector", metavar="LABELS", help="Only these series, as in 'cluster=\"a\"'."
)
@setting(
    "--prometheus-backfill-hours",
    type=click.FloatRange(0, 10**5),
    default=1,
    metavar="N",
    help="The hours of Prometheus's history to send.",
)
@setting(
    "--prometheus-delay-s",
    type=click.FloatRange(0, 86_400),
    default=60,
    metavar="SECONDS",
    help="How long a sample takes to show in Prometheus.",
)
@setting(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=_default_state_dir,
    show_default="~/.local/state/flopledger-agent",
    help="Where it keeps its place, and what it has yet to deliver.",
)
@setting(
    "--poll-interval-s",
    type=click.FloatRange(0.1, 86_400),
    default=30,
    metavar="SECONDS",
    help="The time between polls.",
)
@click.option("--once", is_flag=True, help="Catch up, deliver and exit.")
@config_flag
def agent(**flags: Any) -> None:
    """Send jobs and node states from Slurm or Kubernetes to the service."""
    from flopledger.app import agent_wiring

    agent_wiring.run(agent_wiring.Settings(**flags))
