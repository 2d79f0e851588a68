"""`flopledger alerts`, and the flags that it shares with `serve`."""

import os
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from flopledger.app.cli.flags import job_flags, options_from, store_flag
from flopledger.app.cli.settings import config_flag, of_command, section, setting

if TYPE_CHECKING:
    from flopledger.alerts.settings import AlertSettings

F = TypeVar("F", bound=Callable[..., Any])

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LONGEST_SILENCE_S = 90 * 86_400
_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def receiver_flags(command: F) -> F:
    for flag in (
        setting(
            "--webhook-secret",
            metavar="KEY",
            help="Signs the webhook, as Standard Webhooks. Prefer $FLOPLEDGER_WEBHOOK_SECRET.",
        ),
        setting(
            "--webhook", metavar="URL", help="Send every alert there, in Alertmanager's format."
        ),
    ):
        command = flag(command)
    return command


def alert_settings(
    webhook: str | None, webhook_secret: str | None, heartbeat_url: str | None = None
) -> "AlertSettings":
    from flopledger.alerts.settings import read_settings

    return read_settings(
        section("alert_rule"),
        section("alert_receiver"),
        os.environ,
        webhook=webhook,
        webhook_secret=webhook_secret,
        heartbeat_url=heartbeat_url,
    )


def _as_served(flags: dict[str, Any]) -> tuple["AlertSettings", str]:
    """The settings that `serve` would have, and its public URL."""
    served = {name: str(value) for name, value in of_command("serve").items()}
    names = ("webhook", "webhook_secret", "public_url")
    webhook, secret, public_url = (flags.pop(name) or served.get(name) for name in names)
    return alert_settings(webhook, secret), public_url or "http://127.0.0.1:8501"


def _seconds(text: str) -> float | None:
    if not re.fullmatch(r"(\d{1,9}(\.\d{1,9})?[smhdw])+", text, re.ASCII):
        return None
    return sum(float(n) * _UNITS_S[unit] for n, unit in re.findall(r"([\d.]+)(\w)", text))


def _duration(context: click.Context, parameter: click.Parameter, text: str) -> float:
    seconds = _seconds(text)
    if not seconds or seconds > _LONGEST_SILENCE_S:
        raise click.BadParameter(f"{text!r} is not a length such as 30m, 2h or 7d, up to 90d")
    return seconds


def _time_us(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if (seconds := _seconds(text)) is not None:
        return max(round((time.time() - seconds) * 1e6), 0)
    try:
        stated = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a time such as 2026-05-01T12:00 or 7d") from None
    return max(round(stated.replace(tzinfo=stated.tzinfo or UTC).timestamp() * 1e6), 0)


@click.group(short_help="List, silence, test and replay alerts.")
def alerts() -> None:
    """List, silence, test and replay the alerts that `serve` sends."""


@alerts.command("list", short_help="Show open incidents and silences.")
@click.option(
    "--all", "every", is_flag=True, help="Show closed incidents and expired silences too."
)
@_json_flag
@store_flag
@config_flag
def list_(every: bool, as_json: bool, store: str) -> None:
    """Show open incidents, silences, and the rules and deliveries that are failing."""
    from flopledger.app import alerting

    alerting.show(store, every=every, as_json=as_json)


@alerts.command(short_help="Hold back pages for a while.")
@click.argument("incident", required=False)
@click.option("--job", "job_id", metavar="ID", help="Match the incidents of this job.")
@click.option("--host", metavar="NAME", help="Match those of this node.")
@click.option("--rule", "alertname", metavar="NAME", help="Match those of this rule.")
@click.option("--team", metavar="NAME", help="Match those of this team.")
@click.option("--cluster", metavar="NAME", help="Match those of this cluster.")
@click.option(
    "--for",
    "seconds",
    default="2h",
    show_default=True,
    callback=_duration,
    metavar="LENGTH",
    help="How long it lasts, up to 90d.",
)
@click.option("--reason", default="", metavar="TEXT", help="Why, for whoever lists the silences.")
@click.option("--expire", metavar="SILENCE", help="End this silence now.")
@store_flag
@config_flag
def silence(
    incident: str | None,
    seconds: float,
    reason: str,
    expire: str | None,
    store: str,
    **matchers: Any,
) -> None:
    """Hold back the pages of an incident's job or node, or of all that the flags match."""
    if bool(expire) == bool(incident or any(matchers.values())):
        raise click.UsageError(
            "give an incident or some of --job, --host, --rule, --team and --cluster; or --expire"
        )
    from flopledger.app import alerting

    if expire:
        alerting.end_silence(store, expire)
    else:
        alerting.start_silence(store, incident, matchers, seconds, reason)


@alerts.command(short_help="Send a sample alert to the receivers.")
@click.argument("receivers", nargs=-1, metavar="[RECEIVER]...")
@receiver_flags
@setting("--public-url", metavar="URL", help="The dashboard's address, for the link.")
@config_flag
def test(receivers: tuple[str, ...], **flags: Any) -> None:
    """Send a sample alert and then its resolution, to every receiver or those named."""
    from flopledger.app import alerting

    alerting.send_sample(*_as_served(flags), receivers)


@alerts.command(short_help="Show what the rules would have sent.")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option(
    "--since",
    callback=_time_us,
    metavar="TIME",
    help="From this time in UTC, or as long ago as 7d.",
)
@click.option("--until", callback=_time_us, metavar="TIME", help="Up to this time. [default: now]")
@_json_flag
@receiver_flags
@setting("--public-url", metavar="URL", help="The dashboard's address, for the links.")
@store_flag
@config_flag
@job_flags
def replay(
    paths: tuple[Path, ...],
    since: int | None,
    until: int | None,
    as_json: bool,
    store: str,
    **flags: Any,
) -> None:
    """Show what these rules would have sent over the store's history, or over some files."""
    span_us = since or 0, time.time_ns() // 1000 if until is None else until
    if span_us[0] >= span_us[1]:
        raise click.UsageError("--since must come before --until")
    from flopledger.app import alerting

    settings, public_url = _as_served(flags)
    with alerting.history(store, paths, options_from(flags), settings) as location:
        alerting.show_replay(location, settings, span_us, public_url, as_json=as_json)
