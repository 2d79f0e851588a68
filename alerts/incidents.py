"""From symptoms to incidents, and what to tell of them. No I/O, and the clock is passed in."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal

from msgspec import Struct, structs

from flopledger.alerts.notice import Notice
from flopledger.alerts.silences import Silence, silenced_until_us
from flopledger.alerts.symptoms import SEVERITIES, Condition, Severity, Subject, Symptom
from flopledger.core.frames import US_PER_S

FRESH_US = 3600 * US_PER_S
"""A symptom whose latest evidence is older than this is history."""
_RECURRENCE_US = 3600 * US_PER_S
# The factor by which each recurrence lengthens the time that a symptom must stay away.
_DAMPING = 3
_LONGEST_HOLD_US = 1800 * US_PER_S
_BETWEEN_UPDATES_US = 60 * US_PER_S
_BETWEEN_REFRESHES_US = 300 * US_PER_S

Router = Callable[[Severity, Subject], list[str]]


class Page(Struct):
    """An incident at one severity. Its labels never change, so a rise needs another page."""

    notice: Notice
    """The latest."""
    told: list[str] = []
    said: list[str] = []
    """The symptoms and suspects that it has reported, none of which is news again."""


class Incident(Struct, kw_only=True):
    alert_id: str
    subject: Subject
    fired_us: int
    start_us: int
    revision: int = 0
    updated_us: int = 0
    status: Literal["firing", "resolved", "expired"] = "firing"
    resolution: str | None = None
    recurrences: int = 0
    silenced_until_us: int | None = None
    rules: list[str] = []
    symptoms: dict[str, Symptom] = {}
    """By rule, those that nothing has cleared, even if no longer seen."""
    active_us: dict[str, int] = {}
    pages: dict[Severity, Page] = {}
    shown: Notice | None = None
    """How it stands."""
    notice: Notice | None = None
    notify: list[str] = []
    """The receivers that get `notice` for this revision."""

    def hold_us(self, symptom: Symptom) -> int:
        """One that keeps coming back must stay away longer each time."""
        damped_us = int(symptom.hold_us * _DAMPING ** min(self.recurrences, 10))
        return max(symptom.hold_us, min(damped_us, _LONGEST_HOLD_US))


class Tracker:
    def __init__(
        self, route: Router, public_url: str = "", open_incidents: Iterable[Incident] = ()
    ) -> None:
        self._route, self._public_url = route, public_url
        self.open = {incident.subject.key: incident for incident in open_incidents}
        self._resolved: dict[str, tuple[int, int]] = {}
        """By subject, when a page of it was last resolved, and its recurrences then."""
        self._revisions: list[Incident] = []

    def advance(
        self,
        now_us: int,
        symptoms: Iterable[Symptom],
        condition_of: Callable[[Subject, int], Condition],
        silences: Sequence[Silence] = (),
        unjudged: Collection[str] = (),
    ) -> list[Incident]:
        """The new revisions. The symptoms of rules in `unjudged` stay as they were."""
        active: dict[str, dict[str, Symptom]] = defaultdict(dict)
        for symptom in sorted(symptoms, key=_worth):
            if symptom.is_active(now_us):
                active[symptom.subject.key][symptom.rule] = symptom
        for key, own in active.items():
            fresh = [s for s in own.values() if s.is_live and now_us - s.seen_us <= FRESH_US]
            if fresh and key not in self.open:
                name = hashlib.blake2b(f"{key}\0{now_us}".encode(), digest_size=8).hexdigest()
                since_us = min(symptom.since_us for symptom in fresh)
                self.open[key] = Incident(
                    alert_id=name, subject=fresh[0].subject, fired_us=now_us, start_us=since_us
                )
        for key, incident in list(self.open.items()):
            _not_after(incident, now_us)
            condition = condition_of(incident.subject, now_us)
            self._step(incident, active.get(key, {}), condition, silences, unjudged, now_us)
            if incident.status != "firing":
                del self.open[key]
        self._resolved = {
            k: v for k, v in self._resolved.items() if 0 <= now_us - v[0] < _RECURRENCE_US
        }
        revisions, self._revisions = self._revisions, []
        return revisions

    def _step(
        self,
        incident: Incident,
        active: dict[str, Symptom],
        condition: Condition,
        silences: Sequence[Silence],
        unjudged: Collection[str],
        now_us: int,
    ) -> None:
        before = (len(incident.rules), incident.silenced_until_us)
        _take_in(incident, active, now_us)
        for rule, symptom in list(incident.symptoms.items()):
            if rule in unjudged:
                incident.active_us[rule] = now_us
            elif rule not in active and _has_cleared(incident, symptom, condition, now_us):
                del incident.symptoms[rule]
        standing = sorted(incident.symptoms.values(), key=lambda symptom: symptom.gravity)
        self._resolve_pages(incident, standing, bool(active), condition, now_us)
        if incident.status != "firing":
            return
        if not condition.is_running and all(now_us - s.seen_us > s.expiry_us for s in standing):
            incident.status, incident.resolution = "expired", "Nothing more was heard of it."
            self._revise(incident, now_us)
            return
        # A silenced symptom must not speak for, and so hide, one that is not.
        until_us = [silenced_until_us(silences, s.rule, incident.subject, now_us) for s in standing]
        audible = [
            symptom
            for symptom, end_us in zip(standing, until_us, strict=True)
            if end_us is None and (symptom.severity in incident.pages or symptom.rule in active)
        ]
        incident.silenced_until_us = None if audible else max(filter(None, until_us), default=None)
        if audible and self._tell(incident, audible, now_us):
            return
        shown = self._notice(incident, audible or standing, now_us)
        is_stale = (
            not incident.shown
            or incident.shown.severity != shown.severity
            or (
                _gist(incident.shown) != _gist(shown)
                and now_us - incident.updated_us >= _BETWEEN_REFRESHES_US
            )
        )
        if is_stale or before != (len(incident.rules), incident.silenced_until_us):
            incident.shown = shown
            self._revise(incident, now_us)

    def _resolve_pages(
        self,
        incident: Incident,
        standing: list[Symptom],
        is_active: bool,
        condition: Condition,
        now_us: int,
    ) -> None:
        """A page is resolved once nothing as grave as it stands."""
        gravest = SEVERITIES.index(standing[0].severity) if standing else len(SEVERITIES)
        over = [severity for severity in SEVERITIES[:gravest] if severity in incident.pages]
        is_over = not standing or (
            bool(over) and len(over) == len(incident.pages) and not is_active
        )
        resolution = condition.orderly_end or (
            "It is making progress."
            if condition.progress_us > incident.fired_us
            else "It has cleared."
        )
        for severity in over:
            page = incident.pages.pop(severity)
            self._resolved[incident.subject.key] = now_us, incident.recurrences
            if is_over and not incident.pages:
                incident.status, incident.resolution = "resolved", resolution
            notice = structs.replace(
                page.notice,
                kind="resolved",
                revision=incident.revision + 1,
                time_us=now_us,
                resolution=resolution,
            )
            self._revise(incident, now_us, notice, page.told)
        if is_over and not over:
            incident.status, incident.resolution = "resolved", resolution
            self._revise(incident, now_us)

    def _tell(self, incident: Incident, audible: list[Symptom], now_us: int) -> bool:
        notice = self._notice(incident, audible, now_us)
        suspects = notice.suspects
        news = [notice.symptom, *([repr((suspects.ranks, suspects.hosts))] if suspects else [])]
        if not (page := incident.pages.get(notice.severity)):
            page = incident.pages[notice.severity] = Page(notice)
            if earlier := self._resolved.get(incident.subject.key):
                incident.recurrences = earlier[1] + 1
        receivers = self._route(notice.severity, notice.subject)
        is_news = not set(news) <= set(page.said)
        # The first suspect is told at once, but one that keeps changing is not a stream of pages.
        is_too_soon = (
            notice.symptom in page.said
            and bool(page.notice.suspects)
            and now_us - page.notice.time_us < _BETWEEN_UPDATES_US
        )
        if is_news and not is_too_soon:
            notify = receivers
        elif not (notify := [name for name in receivers if name not in page.told]):
            return False
        page.notice = incident.shown = notice
        page.said = list(dict.fromkeys([*page.said, *news]))
        page.told = list(dict.fromkeys([*page.told, *notify]))
        self._revise(incident, now_us, notice, notify)
        return True

    def _notice(self, incident: Incident, symptoms: list[Symptom], now_us: int) -> Notice:
        lead, revision = symptoms[0], incident.revision + 1
        peers = [symptom for symptom in symptoms if symptom.severity == lead.severity]
        suspects = next((symptom.suspects for symptom in peers if symptom.suspects), lead.suspects)
        first = page.notice if (page := incident.pages.get(lead.severity)) else None
        own_key = incident.alert_id if revision == 1 else f"{incident.alert_id}-{revision}"
        return Notice(
            alert_id=incident.alert_id,
            revision=revision,
            key=first.key if first else own_key,
            kind="updated" if first else "opened",
            alertname=first.alertname if first else lead.rule,
            severity=lead.severity,
            subject=first.subject if first else lead.subject,
            symptom=lead.rule,
            start_us=first.start_us if first else min(now_us, *(s.since_us for s in peers)),
            time_us=now_us,
            summary=lead.summary,
            action=" ".join(filter(None, (lead.action, suspects.remedy))),
            evidence=(*lead.evidence, *(f"Also {s.rule}: {s.summary}" for s in symptoms[1:])),
            suspects=suspects,
            lost_gpu_hours_per_hour=lead.lost_gpu_hours_per_hour,
            public_url=self._public_url,
        )

    def _revise(
        self,
        incident: Incident,
        now_us: int,
        notice: Notice | None = None,
        notify: Sequence[str] = (),
    ) -> None:
        incident.revision, incident.updated_us = incident.revision + 1, now_us
        incident.notice, incident.notify = notice, list(notify)
        self._revisions.append(copy.deepcopy(incident))


def _worth(symptom: Symptom) -> tuple[bool, float, int]:
    """Of one rule's symptoms of one subject, the last in this order stands for all."""
    return symptom.is_live, symptom.lost_gpu_hours_per_hour or 0, symptom.seen_us


def _gist(notice: Notice) -> tuple[object, ...]:
    return notice.summary, notice.suspects, notice.lost_gpu_hours_per_hour


def _not_after(incident: Incident, now_us: int) -> None:
    """Once the clock is set back, the times that it had read would keep the incident open."""
    incident.active_us = {rule: min(at_us, now_us) for rule, at_us in incident.active_us.items()}
    if incident.updated_us <= now_us:
        return
    incident.updated_us = now_us
    incident.fired_us = min(incident.fired_us, now_us)
    incident.start_us = min(incident.start_us, now_us)
    for rule, symptom in incident.symptoms.items():
        incident.symptoms[rule] = structs.replace(symptom, seen_us=min(symptom.seen_us, now_us))
    for page in incident.pages.values():
        page.notice = structs.replace(page.notice, time_us=min(page.notice.time_us, now_us))


def _take_in(incident: Incident, active: dict[str, Symptom], now_us: int) -> None:
    for rule, symptom in sorted(active.items(), key=lambda item: item[1].due_us):
        earlier = incident.symptoms.get(rule)
        if earlier and earlier.suspects and not symptom.suspects:
            symptom = structs.replace(symptom, suspects=earlier.suspects)
        incident.symptoms[rule], incident.active_us[rule] = symptom, now_us
        incident.rules = list(dict.fromkeys([*incident.rules, rule]))


def _has_cleared(incident: Incident, symptom: Symptom, condition: Condition, now_us: int) -> bool:
    """That a stall is no longer seen proves nothing: its telemetry may have stopped."""
    clear_us = incident.active_us[symptom.rule] + incident.hold_us(symptom)
    well_us = condition.progress_us if symptom.needs_progress else now_us
    return bool(condition.orderly_end) or well_us >= clear_us
