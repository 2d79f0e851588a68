"""Run the rules over the present, and store what that does to the incidents."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import orjson

from flopledger.alerts import records
from flopledger.alerts.incidents import FRESH_US, Incident, Tracker
from flopledger.alerts.rules.own import Watcher
from flopledger.alerts.scene import Scene
from flopledger.alerts.settings import AlertSettings
from flopledger.alerts.symptoms import Symptom
from flopledger.core.errors import FlopledgerError
from flopledger.sql import publishing
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store

_RULES_STATE = "alert_rules"

log = logging.getLogger(__name__)


class Evaluator:
    """`evaluate` and `run_own_rules` have a thread each, so a slow query delays no page."""

    def __init__(
        self, store: Store, settings: AlertSettings, public_url: str, started_us: int
    ) -> None:
        self._store, self._settings, self._listening_us = store, settings, started_us
        incidents = records.read_open(store)
        for incident in incidents:
            # When they were last seen is not stored, and may be as late as now.
            incident.active_us = dict.fromkeys(incident.active_us, started_us)
        self.tracker = Tracker(settings.route, public_url, incidents)
        self._watchers = [Watcher(rule) for rule in settings.own_rules]
        self._own: dict[str, list[Symptom]] = {}
        self._unwritten: list[Incident] = []
        self._written_state = b""
        self._was_cut_off = False
        self._reach_us = FRESH_US + settings.reach_us
        self.failures: dict[str, str] = {}
        """By rule, why its last evaluation failed."""
        self.analysed_us: int | None = None
        """How far the analysis has brought the running jobs, if there are any."""

    def check_own_rules(self, reader: Reader) -> None:
        for rule in self._settings.own_rules:
            try:
                rule.check(reader, self._listening_us)
            except FlopledgerError as error:
                raise FlopledgerError(f"the alert rule {rule.name!r}: {error}") from None

    def run_own_rules(self, store: Store, reader: Reader, now_us: int) -> None:
        scene = Scene(store, now_us - self._reach_us, now_us)
        for watcher in self._watchers:
            name = watcher.rule.name
            self._own[name] = self._tried(name, partial(watcher.symptoms, reader, scene, now_us))

    def listen_afresh(self) -> None:
        """What looks like a silence may be a jump of the clock."""
        self._was_cut_off = True

    def evaluate(self, now_us: int) -> list[Incident]:
        """The revisions that are now stored. If the store refuses them, the next call has them."""
        store = self._store
        # While the store was away, nothing could arrive.
        if self._was_cut_off:
            self._listening_us = now_us
        self._was_cut_off = True  # until the store has taken this evaluation's revisions
        scene = Scene(store, now_us - self._reach_us, now_us, listening_since_us=self._listening_us)
        running = [
            a for run in scene.runs.values() for a in run.attempts if a["state"] == "RUNNING"
        ]
        self.analysed_us = max((attempt["end_us"] for attempt in running), default=None)
        symptoms: list[Symptom] = []
        for rule in self._settings.rules:
            symptoms += self._tried(rule.name, partial(rule.find, scene))
        own, failures = dict(self._own), dict(self.failures)
        symptoms += [symptom for found in own.values() for symptom in found]
        unjudged = {*failures, *(w.rule.name for w in self._watchers if w.rule.name not in own)}
        silences = records.read_silences(store, now_us)
        self._write_state(failures)
        self._unwritten += self.tracker.advance(
            now_us, symptoms, scene.condition_of, silences, unjudged
        )
        records.write_revisions(store, self._unwritten)
        written, self._unwritten, self._was_cut_off = self._unwritten, [], False
        return written

    def _tried(self, name: str, find: Callable[[], Iterable[Symptom]]) -> list[Symptom]:
        try:
            found = list(find())
        except Exception as error:
            is_bug = not isinstance(error, FlopledgerError)
            cause = repr(error) if is_bug else str(error)[:500]
            if name not in self.failures:
                log.error("the alert rule %r failed: %s", name, cause, exc_info=is_bug)
            self.failures[name] = cause
            return []
        if self.failures.pop(name, None):
            log.info("the alert rule %r works again", name)
        return found

    def _write_state(self, failures: dict[str, str]) -> None:
        settings = self._settings
        state = orjson.dumps(
            [
                (rule.name, rule.severity, rule in settings.rules, failures.get(rule.name))
                for rule in (*settings.rules, *settings.own_rules)
            ]
        )
        if state != self._written_state:
            publishing.write_state(self._store, _RULES_STATE, state.decode())
            self._written_state = state
