"""/healthz, /readyz and /metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from flopledger.app.service.access import refuse_reader
from flopledger.app.service.shared_store import SharedStore
from flopledger.core.errors import StoreError
from flopledger.core.results import JOBS

_JOB_GAUGES = {
    "mfu": ("mfu_ratio", "Model FLOPs utilisation"),
    "goodput": ("goodput_ratio", "Productive time over the time that has evidence"),
    "coverage": ("coverage_ratio", "Share of the allocated time that has evidence"),
    "gpus": ("gpus", "GPUs held"),
    "tokens_per_s": ("tokens_per_second", "Tokens a second over all GPUs"),
}
_LABELS = ("job_id", "cluster", "user", "team")


class RunningJobs(Collector):
    """An unknown figure has no sample, rather than a zero."""

    def __init__(self, shared: SharedStore) -> None:
        self._shared = shared

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            with self._shared.turn() as store:
                jobs = store.select(JOBS, "WHERE state = 'RUNNING'").to_dicts()
        except StoreError:
            jobs = None
        yield GaugeMetricFamily(
            "flopledger_store_up", "Whether the store answers", jobs is not None
        )
        for column, (name, text) in _JOB_GAUGES.items():
            family = GaugeMetricFamily(f"flopledger_job_{name}", text, labels=_LABELS)
            for job in jobs or ():
                if job[column] is not None:
                    family.add_metric([job[label] or "" for label in _LABELS], job[column])
            yield family


def health_routes(
    shared: SharedStore,
    registry: CollectorRegistry,
    read_token: str | None,
    is_alive: Callable[[], bool],
    is_stopping: Callable[[], bool],
) -> list[Route]:
    async def healthz(request: Request) -> Response:
        return (
            PlainTextResponse("ok\n") if is_alive() else PlainTextResponse("a thread died\n", 503)
        )

    def readyz(request: Request) -> Response:
        if is_stopping():
            return PlainTextResponse("stopping\n", 503)
        try:
            with shared.turn() as store:
                store.frame("SELECT 1")
        except StoreError:
            return PlainTextResponse("the store is away\n", 503)
        return PlainTextResponse("ok\n")

    def metrics(request: Request) -> Response:
        refusal = refuse_reader(request, read_token)
        return refusal or Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [Route("/healthz", healthz), Route("/readyz", readyz), Route("/metrics", metrics)]
