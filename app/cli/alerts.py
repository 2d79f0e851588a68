"""`flopledger alerts`, and the flags that it shares with `serve`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from flopledger.app.cli.flags import job_flags, options_from, store_flag
from flopledger.app.cli.settings import config_flag, of_command, section, setting
from flopledger.app.cli.window import length_s, span_from

if TYPE_CHECKING:
    from flopledger.alerts.settings import AlertSettings

F = TypeVar("F", bound=Callable[..., Any])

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


def _duration(context: click.Context, parameter: click.Parameter, text: str) -> float:
    seconds = length_s(text)
    if not seconds or seconds > _LONGEST_SILENCE_S:
        raise click.BadParameter(f"{text!r} is not a length such as 30m, 2h or 7d, up to 90d")
    return seconds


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
    from flopledger.app.alerting import listing

    listing.show(store, every=every, as_json=as_json)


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
    from flopledger.app.alerting import silencing

    if expire:
        silencing.end_silence(store, expire)
    else:
        silencing.start_silence(store, incident, matchers, seconds, reason)


@alerts.command(short_help="Send a sample alert to the receivers.")
@click.argument("receivers", nargs=-1, metavar="[RECEIVER]...")
@receiver_flags
@setting("--public-url", metavar="URL", help="The dashboard's address, for the link.")
@config_flag
def test(receivers: tuple[str, ...], **flags: Any) -> None:
    """Send a sample alert and then its resolution, to every receiver or those named."""
    from flopledger.app.alerting import sampling

    sampling.send_sample(*_as_served(flags), receivers)


@alerts.command(short_help="Show what the rules would have sent.")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option("--since", metavar="TIME", help="From this date or time, or as long ago as 7d.")
@click.option("--until", metavar="TIME", help="Up to this time. [default: now]")
@_json_flag
@receiver_flags
@setting("--public-url", metavar="URL", help="The dashboard's address, for the links.")
@store_flag
@config_flag
@job_flags
def replay(
    paths: tuple[Path, ...],
    since: str | None,
    until: str | None,
    as_json: bool,
    store: str,
    **flags: Any,
) -> None:
    """Show what these rules would have sent over the store's history, or over some files."""
    settings, public_url = _as_served(flags)
    options = options_from(flags)
    span_us = span_from(since, until or "0s", options.tz)
    from flopledger.app.alerting import replaying

    with replaying.history(store, paths, options, settings) as location:
        replaying.show_replay(location, settings, span_us, public_url, as_json=as_json)
