"""`flopledger serve`."""

import re
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flopledger.app.cli.alerts import alert_settings, receiver_flags
from flopledger.app.cli.flags import job_flags, options_from, store_flag
from flopledger.app.cli.settings import config_flag, section, setting

if TYPE_CHECKING:
    from flopledger.app.service.settings import ServiceSettings

ROLES = ("receiver", "analysis", "sql", "dashboard", "alerts")
_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOR_FILES_ONLY = ("job", "columns")


def _roles(context: click.Context, parameter: click.Parameter, text: str) -> frozenset[str]:
    roles = frozenset(re.findall(r"\w+", text))
    if not roles or not roles.issubset(ROLES):
        raise click.BadParameter(f"give some of {','.join(ROLES)}")
    return roles


def _worker(context: click.Context, parameter: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter("write it as 0/3, 1/3 or 2/3 for one of three workers")
    return int(match[1]), int(match[2])


def _url(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", text):
        raise click.BadParameter("write it as https://HOST/PATH")
    return text or None


@click.command(short_help="Run the live service: OTLP, dashboards, SQL and alerts.")
@store_flag
@config_flag
@setting(
    "--listen",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="The address of every port. Any but loopback needs both tokens.",
)
@setting(
    "--otlp-http-port",
    type=_PORT,
    default=4318,
    metavar="PORT",
    help="OTLP over HTTP, and /healthz, /readyz and /metrics.",
)
@setting("--otlp-grpc-port", type=_PORT, default=4317, metavar="PORT", help="OTLP over gRPC.")
@setting(
    "--sql-port",
    type=_PORT,
    default=8123,
    metavar="PORT",
    help="ClickHouse's HTTP protocol, read-only.",
)
@setting("--dashboard-port", type=_PORT, default=8501, metavar="PORT", help="The dashboards.")
@setting(
    "--public-url",
    callback=_url,
    metavar="URL",
    help="Where people reach the dashboard, for links.",
)
@setting(
    "--analysis-interval-s",
    type=click.FloatRange(0.1, 86400),
    default=15,
    metavar="SECONDS",
    help="The time between analysis passes.",
)
@setting(
    "--retention-days",
    type=click.IntRange(0, 36500),
    default=30,
    metavar="N",
    help="How long GPU samples, collectives and dumps are kept; 0 is for ever.",
)
@setting(
    "--write-token",
    metavar="TOKEN",
    show_default=False,
    help="For collectors and agents. Prefer $FLOPLEDGER_WRITE_TOKEN.",
)
@setting(
    "--read-token",
    metavar="TOKEN",
    show_default=False,
    help="For SQL, the dashboard and /metrics. Prefer $FLOPLEDGER_READ_TOKEN.",
)
@setting("--tls-cert", type=_FILE, help="A PEM certificate chain, for all ports.")
@setting("--tls-key", type=_FILE, help="Its private key.")
@receiver_flags
@setting(
    "--heartbeat-url",
    metavar="URL",
    help="Fetched each minute while the alerts work, for a monitor outside.",
)
@setting(
    "--roles",
    default=",".join(ROLES),
    callback=_roles,
    metavar="A,B",
    help="The parts that this process runs.",
)
@setting(
    "--worker",
    default="0/1",
    callback=_worker,
    metavar="I/N",
    help="This one of N analysis workers, from 0.",
)
@setting(
    "--store-cluster",
    metavar="NAME",
    help="Make replicated and distributed tables on this ClickHouse cluster.",
)
@job_flags
def serve(**flags: Any) -> None:
    """Receive OTLP, analyse it as it comes, answer SQL and send alerts.

    Each flag up to --store-cluster can also be set in the environment, as FLOPLEDGER_SQL_PORT and
    so on. Those after it are defaults for jobs that were not imported with their own.
    """
    if any(flags[name] for name in _FOR_FILES_ONLY):
        raise click.UsageError("--job and --columns act on files, and mean nothing to serve")
    from flopledger.app.service import run
    from flopledger.ingest.formats import line_formats

    run.serve(service_settings(flags), line_formats(section("log_pattern")))


def service_settings(flags: dict[str, Any]) -> "ServiceSettings":
    from flopledger.app.service.settings import ServiceSettings

    flags["interval_s"] = flags.pop("analysis_interval_s")
    flags["alerts"] = alert_settings(
        *map(flags.pop, ("webhook", "webhook_secret", "heartbeat_url"))
    )
    own = {f.name: flags.pop(f.name) for f in fields(ServiceSettings) if f.name in flags}
    return ServiceSettings(**own, defaults=options_from(flags))
