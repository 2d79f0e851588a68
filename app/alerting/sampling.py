"""`alerts test`: send a sample to the receivers."""

import secrets
import time
from collections.abc import Sequence

import click
from msgspec import structs

from flopledger.alerts.dispatch import now_us
from flopledger.alerts.notice import Notice
from flopledger.alerts.outbox import judge
from flopledger.alerts.receivers.base import Receiver, Verdict
from flopledger.alerts.settings import AlertSettings
from flopledger.alerts.symptoms import Subject
from flopledger.alerts.transport import send
from flopledger.app.alerting.author import user_name
from flopledger.core.errors import FlopledgerError
from flopledger.dashboards.wording import counted


def send_sample(settings: AlertSettings, public_url: str, names: Sequence[str]) -> None:
    known = {receiver.name: receiver for receiver in settings.receivers}
    if not known:
        raise FlopledgerError(
            "there is no receiver: pass --webhook URL, or add an [[alert_receiver]]"
        )
    if unknown := next((name for name in names if name not in known), None):
        raise FlopledgerError(f"there is no receiver {unknown!r}, only {', '.join(known)}")
    errors = {name: _try_sample(known[name], public_url) for name in names or known}
    for name, error in errors.items():
        click.echo(f"{name}: {error or 'took the sample and its resolution'}")
    if failed := sum(map(bool, errors.values())):
        raise FlopledgerError(f"{counted(failed, 'receiver')} did not take the sample")


def _try_sample(receiver: Receiver, public_url: str) -> str | None:
    alert_id, at_us = secrets.token_hex(8), now_us()
    opened = Notice(
        alert_id=alert_id,
        revision=1,
        key=alert_id,
        kind="opened",
        alertname="Test",
        severity=receiver.severities[0],
        subject=Subject(job_id="sample", user=user_name()),
        symptom="Test",
        start_us=at_us,
        time_us=at_us,
        summary="This is a sample from `flopledger alerts test`.",
        action="Nothing is wrong.",
        lost_gpu_hours_per_hour=0,
        public_url=public_url,
    )
    resolved = structs.replace(opened, revision=2, kind="resolved", resolution="It was a sample.")
    for notice in (opened, resolved):
        time.sleep(receiver.MIN_GAP_S if notice is resolved else 0)
        request = receiver.request(structs.replace(notice, time_us=now_us()), now_us())
        verdict, error = judge(receiver, send(request, receiver.timeout_s))
        if verdict is not Verdict.DELIVERED:
            return error
    return None
