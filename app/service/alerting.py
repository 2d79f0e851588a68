"""The alerts' part of the service: its threads, its metrics, and the route that takes silences."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from prometheus_client import CollectorRegistry
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from flopledger.alerts import records
from flopledger.alerts.dispatch import Dispatch, now_us
from flopledger.alerts.evaluation import Evaluator
from flopledger.alerts.rules.own import LIMITS
from flopledger.alerts.settings import AlertSettings
from flopledger.alerts.silences import Silence
from flopledger.app.service.shared_store import SharedStore
from flopledger.core.errors import FlopledgerError, StoreError
from flopledger.core.frames import US_PER_S
from flopledger.ingest.otlp.http import writer_endpoint
from flopledger.ingest.otlp.receiver import Receiver, RefusalError, store_away
from flopledger.sql.connection import another_client
from flopledger.sql.publishing import PATIENCE_STATE, write_state
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store

# With the analysis in another process, nothing says when a pass has ended.
_POLL_S = 5
_STALE_ANALYSIS_S = 600
_CLOCK_JUMP_S = 30

log = logging.getLogger(__name__)


class Alerting(Collector):
    def __init__(
        self,
        location: str,
        settings: AlertSettings,
        public_url: str,
        interval_s: float,
        registry: CollectorRegistry,
        *,
        is_woken: bool,
    ) -> None:
        """`is_woken` when this process calls `wake` after each pass of the analysis."""
        store = Store(another_client(location))
        self._settings, self._interval_s = settings, interval_s
        self._wait_s = 2 * interval_s if is_woken else min(interval_s, _POLL_S)
        self._evaluator = Evaluator(store, settings, public_url, now_us())
        self._threads = [threading.Thread(target=self._run, name="alerts")]
        if settings.own_rules:
            client = another_client(location)
            reader = Reader(client, LIMITS)
            self._evaluator.check_own_rules(reader)
            self._threads.append(
                threading.Thread(
                    target=self._run_own, args=(Store(client), reader), name="own rules"
                )
            )
        write_state(store, PATIENCE_STATE, settings.patience.to_json())
        self._dispatch = Dispatch(
            Store(another_client(location)), settings.receivers, settings.heartbeat_url, registry
        )
        self._bell, self._stopping = threading.Event(), threading.Event()
        self._clock_offset_s = time.time() - time.monotonic()
        self._evaluated_us: int | None = None
        self._firing: Counter[tuple[str, str]] = Counter()
        registry.register(self)

    def start(self) -> None:
        self._dispatch.start()
        self._dispatch.post((), self._evaluator.tracker.open.values())
        for thread in self._threads:
            thread.start()
        names = ", ".join(receiver.name for receiver in self._settings.receivers)
        log.info(
            "alerts: %s", f"to {names}" if names else "no receiver; see `flopledger alerts list`"
        )

    def wake(self) -> None:
        self._bell.set()

    def is_alive(self) -> bool:
        return self._dispatch.is_alive() and all(thread.is_alive() for thread in self._threads)

    def stop(self) -> None:
        self._stopping.set()
        self._bell.set()
        for thread in self._threads:
            thread.join()
        self._dispatch.stop()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        firing = GaugeMetricFamily(
            "flopledger_alerts_firing", "Open incidents", labels=("alertname", "severity")
        )
        for labels, count in self._firing.items():
            firing.add_metric(labels, count)
        failing = GaugeMetricFamily(
            "flopledger_alert_rule_failing",
            "1 if its last evaluation failed",
            labels=("alertname",),
        )
        for rule in (*self._settings.rules, *self._settings.own_rules):
            failing.add_metric([rule.name], rule.name in self._evaluator.failures)
        yield from (firing, failing)
        if self._evaluated_us:
            yield GaugeMetricFamily(
                "flopledger_alerts_last_success_timestamp_seconds",
                "When the rules last ran",
                self._evaluated_us / US_PER_S,
            )

    def _run(self) -> None:
        while True:
            self._bell.wait(self._wait_s)
            if self._stopping.is_set():
                return
            self._bell.clear()
            _guarded(self._evaluate)

    def _evaluate(self) -> None:
        evaluator = self._evaluator
        offset_s = time.time() - time.monotonic()
        if abs(offset_s - self._clock_offset_s) > _CLOCK_JUMP_S:
            log.warning("the clock jumped by %+d s", offset_s - self._clock_offset_s)
            evaluator.listen_afresh()
        self._clock_offset_s = offset_s
        revisions = evaluator.evaluate(at_us := now_us())
        incidents = evaluator.tracker.open.values()
        self._dispatch.post(revisions, incidents)
        for notice in filter(None, (revision.notice for revision in revisions)):
            log.info("alert %s %s: %s", notice.alert_id, notice.kind, notice.headline)
        self._evaluated_us = at_us
        self._firing = Counter((i.shown.alertname, i.shown.severity) for i in incidents if i.shown)
        # A monitor outside must also hear of it when the service runs and cannot see.
        stale_us = max(_STALE_ANALYSIS_S, 4 * self._interval_s) * US_PER_S
        is_blind = any(rule.name in evaluator.failures for rule in self._settings.rules)
        if not is_blind and at_us - (evaluator.analysed_us or at_us) < stale_us:
            self._dispatch.pulse()

    def _run_own(self, store: Store, reader: Reader) -> None:
        while True:
            _guarded(lambda: self._evaluator.run_own_rules(store, reader, now_us()))
            if self._stopping.wait(self._interval_s):
                return


def _guarded(work: Callable[[], None]) -> None:
    try:
        work()
    except StoreError as error:
        log.warning("alerts: %s", error)
    except Exception:
        log.exception("the evaluation of the alerts failed")


def silence_route(receiver: Receiver, shared: SharedStore) -> Route:
    def add_silence(body: bytes, request: Request) -> Response:
        try:
            silence = msgspec.json.decode(body, type=Silence)
            with shared.turn() as store:
                records.write_silence(store, silence)
        except StoreError as error:
            raise store_away(error) from None
        except (msgspec.DecodeError, UnicodeError, FlopledgerError) as error:
            raise RefusalError(400, "bad_silence", str(error)[:200]) from None
        return JSONResponse({})

    return Route("/v1/silences", writer_endpoint(receiver, add_silence), methods=["POST"])
