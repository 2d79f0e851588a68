"""What the rules would have sent over stored history. Nothing is written or sent."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import structs

from flopledger.alerts.incidents import Tracker
from flopledger.alerts.notice import Notice
from flopledger.alerts.rules.base import us
from flopledger.alerts.rules.own import OwnRule, Watcher
from flopledger.alerts.scene import Scene
from flopledger.alerts.settings import AlertSettings
from flopledger.alerts.symptoms import Symptom
from flopledger.core.errors import FlopledgerError
from flopledger.core.frames import US_PER_S
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store

_MOST_QUERIES = 200
_LEAST_QUERY_STEP_US = 300 * US_PER_S
_LONGEST_WAIT_US = 2**50


@dataclass
class Replay:
    sent: list[tuple[Notice, list[str]]] = field(default_factory=list)
    """In order, each with the receivers that its route names."""
    notes: list[str] = field(default_factory=list)


def replay(
    store: Store,
    reader: Reader,
    settings: AlertSettings,
    since_us: int,
    until_us: int,
    interval_s: float,
    public_url: str = "",
) -> Replay:
    scene, result = Scene(store, since_us - settings.reach_us, until_us, is_replay=True), Replay()
    symptoms = [symptom for rule in settings.rules for symptom in rule.find(scene)]
    starts_us = (attempt["start_us"] for run in scene.runs.values() for attempt in run.attempts)
    ends_us = (attempt["end_us"] for run in scene.runs.values() for attempt in run.attempts)
    span_us = (
        max(min(starts_us, default=since_us), since_us),
        min(max(ends_us, default=until_us), until_us),
    )
    for rule in settings.own_rules:
        if not rule.can_be_replayed:
            result.notes.append(
                f"The rule {rule.name} was left out: its query has no {{now:DateTime}}."
            )
            continue
        try:
            symptoms += list(_episodes(rule, reader, scene, *span_us))
        except FlopledgerError as error:
            result.notes.append(f"The rule {rule.name} failed: {error}")
    by_subject = defaultdict(list)
    for symptom in symptoms:
        by_subject[symptom.subject.key].append(symptom)
    for own in by_subject.values():
        tracker = Tracker(settings.route, public_url)
        sent = _follow(tracker, own, scene, us(interval_s))
        result.sent += [one for one in sent if one[0].time_us >= since_us]
    result.sent.sort(key=lambda one: (one[0].time_us, one[0].alert_id, one[0].revision))
    return result


def _follow(
    tracker: Tracker, symptoms: list[Symptom], scene: Scene, interval_us: int
) -> Iterator[tuple[Notice, list[str]]]:
    """The service's own steps for one subject, leaving out those at which nothing can change."""

    def next_pass_us(time_us: int) -> int:
        return -(-time_us // interval_us) * interval_us

    edges_us = [next_pass_us(symptom.due_us) for symptom in symptoms]
    for symptom in symptoms:
        if symptom.until_us is not None:
            edges_us += [
                next_pass_us(symptom.until_us) - interval_us,
                next_pass_us(symptom.until_us),
            ]
    heapq.heapify(edges_us)
    now_us, wait_us = -1, interval_us
    while edges_us or tracker.open:
        # Holds and expiries run out between the edges, and matter less the longer they are.
        if tracker.open and (not edges_us or now_us + wait_us < edges_us[0]):
            now_us, wait_us = next_pass_us(now_us + wait_us), wait_us + wait_us // 8
        elif (edge_us := heapq.heappop(edges_us)) > now_us:
            now_us, wait_us = edge_us, interval_us * 7 // 8
        else:
            continue
        if now_us > scene.now_us:
            return
        wait_us = min(wait_us, _LONGEST_WAIT_US)
        for revision in tracker.advance(now_us, symptoms, scene.condition_of):
            if revision.notice:
                yield revision.notice, revision.notify


def _episodes(
    rule: OwnRule, reader: Reader, scene: Scene, from_us: int, to_us: int
) -> Iterator[Symptom]:
    watcher, step_us = Watcher(rule), max((to_us - from_us) // _MOST_QUERIES, _LEAST_QUERY_STEP_US)
    for now_us in range(from_us, to_us + 1, step_us):
        for symptom in watcher.symptoms(reader, scene, now_us):
            if symptom.due_us <= now_us:
                yield structs.replace(symptom, due_us=now_us, until_us=now_us + step_us)
