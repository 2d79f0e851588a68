"""The `[[alert_rule]]` and `[[alert_receiver]]` tables, checked before anything starts."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from flopledger.alerts.receivers import RECEIVERS
from flopledger.alerts.receivers.base import Receiver, check_url
from flopledger.alerts.rules import RULES
from flopledger.alerts.rules.base import Rule, us
from flopledger.alerts.rules.own import OwnRule
from flopledger.alerts.rules.stopped import JobStalled
from flopledger.alerts.symptoms import Severity, Subject
from flopledger.core.errors import FlopledgerError
from flopledger.core.patience import Patience

T = TypeVar("T", bound=msgspec.Struct)
Table = Mapping[str, Any]

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NAME = re.compile(r"[\w][\w .-]{0,63}")


@dataclass(frozen=True)
class AlertSettings:
    rules: tuple[Rule, ...]
    own_rules: tuple[OwnRule, ...]
    receivers: tuple[Receiver, ...]
    patience: Patience
    heartbeat_url: str | None = field(repr=False)

    @property
    def reach_us(self) -> int:
        """How far before a symptom is due any built-in rule's evidence can lie."""
        return us(max((rule.reach_s() for rule in self.rules), default=0))

    def route(self, severity: Severity, subject: Subject) -> list[str]:
        return [one.name for one in self.receivers if one.takes(severity, subject)]


def read_settings(
    rules: Sequence[Table] = (),
    receivers: Sequence[Table] = (),
    environment: Mapping[str, str] | None = None,
    *,
    webhook: str | None = None,
    webhook_secret: str | None = None,
    heartbeat_url: str | None = None,
) -> AlertSettings:
    if webhook_secret and not webhook:
        raise FlopledgerError("--webhook-secret needs --webhook")
    try:
        if heartbeat_url:
            check_url(heartbeat_url)
    except ValueError as error:
        raise FlopledgerError(f"--heartbeat-url: {error}") from None
    short = [{"type": "webhook", "url": webhook, "secret": webhook_secret or ""}] if webhook else []
    made = [_receiver(table, environment or {}) for table in (*short, *receivers)]
    stated = [_rule(table) for table in rules]
    for what, named in (("receiver", made), ("rule", stated)):
        names = [one.name for one in named]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise FlopledgerError(f"the alert {what} {twice!r}: two have this name")
    every = {name: kind(name=name) for name, kind in RULES.items()} | {r.name: r for r in stated}
    stall = every[JobStalled.__name__]
    assert isinstance(stall, JobStalled)
    enabled = [rule for rule in every.values() if rule.enabled]
    return AlertSettings(
        rules=tuple(rule for rule in enabled if not isinstance(rule, OwnRule)),
        own_rules=tuple(rule for rule in enabled if isinstance(rule, OwnRule)),
        receivers=tuple(made),
        patience=stall.patience,
        heartbeat_url=heartbeat_url,
    )


def _rule(table: Table) -> Rule:
    name = table.get("name")
    if not isinstance(name, str):
        raise FlopledgerError("an [[alert_rule]] has no name")
    if name not in RULES and "sql" not in table:
        hint = _nearest(name, RULES)
        raise FlopledgerError(f"the alert rule {name!r}: it has no sql, and is not built in{hint}")
    return _made(RULES.get(name, OwnRule), table, f"the alert rule {name!r}")


def _receiver(table: Table, environment: Mapping[str, str]) -> Receiver:
    kind = str(table.get("type"))
    name = table.get("name", kind if kind in RECEIVERS else "unnamed")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise FlopledgerError("an [[alert_receiver]]'s name must be a few words, such as on-call")
    what = f"the alert receiver {name!r}"
    if kind not in RECEIVERS:
        raise FlopledgerError(f"{what}: its type must be one of {', '.join(RECEIVERS)}")

    def value_of(match: re.Match[str]) -> str:
        if not environment.get(match[1]):
            raise FlopledgerError(f"{what}: the environment variable {match[1]} is not set")
        return environment[match[1]].strip()

    fields = {
        key: _VARIABLE.sub(value_of, value) if isinstance(value, str) else value
        for key, value in table.items()
        if key != "type"
    }
    return _made(RECEIVERS[kind], fields | {"name": name}, what)


def _made(kind: type[T], table: Table, what: str) -> T:
    fields = {key.replace("-", "_"): value for key, value in table.items()}
    known = kind.__struct_fields__
    if unknown := next((key for key in fields if key not in known), None):
        hint = _nearest(unknown, known) or f"; it has {', '.join(known)}"
        raise FlopledgerError(f"{what}: it has no setting {unknown!r}{hint}")
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).replace("`", "").partition(" - at $.")
        cause = cause.replace("Object missing required field", "it needs a")
        cause += "; use critical, warning or info" if key.startswith("severit") else ""
        where = f"{key}: " if key else ""
        raise FlopledgerError(f"{what}: {where}{cause[0].lower()}{cause[1:]}") from None


def _nearest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f"; did you mean {close[0]}?" if close else ""
