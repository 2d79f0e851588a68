"""Pages over a simulated fleet, held against what was planted in it.

Usage: python benchmarks/paging.py [--gpus 4096] [--days 7] [--seed 1000] [--tick SECONDS]

By default the fleet is imported and replayed. With --tick it is sent as OTLP instead, and the
service's own analysis and rules run at each tick of a simulated clock: keep that fleet small.
It exits with 1 if an incident does not page exactly once, or if anything else pages.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from flopledger.alerts.evaluation import Evaluator
from flopledger.alerts.notice import Notice
from flopledger.alerts.replay import replay
from flopledger.alerts.rules.own import LIMITS
from flopledger.alerts.settings import AlertSettings, read_settings
from flopledger.app.analysis.analyst import Analyst
from flopledger.core.options import Options
from flopledger.ingest.formats import line_formats
from flopledger.ingest.importer import import_paths
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import read_logs
from flopledger.ingest.otlp.metrics import read_metrics
from flopledger.simulator.files import write_files
from flopledger.simulator.fleet import SPARSE, fleet
from flopledger.simulator.history import History
from flopledger.simulator.otlp import Collectors
from flopledger.simulator.recording import Recording
from flopledger.simulator.truth import Incident, incidents_of
from flopledger.sql.connection import connect
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store, open_store

# The job's own design, or routine: no rule is meant for these, though a large one may trip one.
NO_RULE = (
    *("stage_imbalance", "sequence_imbalance", "expert_imbalance"),
    *("placement", "data_stall", "preemption"),
)
STEADY = replace(SPARSE, has_steady_scrapes=True)
OF_A_NODE = ("gpu_fault", "lemon_node")
# One that begins in the last hour may not be due yet, and a page can follow an end by as much.
MARGIN_S = 3600


def replayed(history: History, recording: Recording, folder: Path) -> list[Notice]:
    write_files(history, folder / "files", recording)
    with connect(str(folder / "store"), create=True) as client:
        store, end_us = Store(client), round(history.end_s * 1e6)
        import_paths(store, [folder / "files"], Options(tz="UTC"))
        Analyst(store).run_pass(end_us)
        result = replay(store, Reader(client, LIMITS), read_settings(), 0, end_us, 15)
    return [notice for notice, _ in result.sent]


def lived(
    history: History, recording: Recording, folder: Path, tick_s: float, settings: AlertSettings
) -> Iterator[Notice]:
    collectors, trainers = Collectors(history, recording), list(line_formats([]))
    with (
        open_store(str(folder / "store"), create=True) as store,
        closing(Committer(store)) as writer,
    ):
        analyst, now_s = Analyst(store), history.start_s
        evaluator = Evaluator(store, settings, "", round(now_s * 1e6))
        while now_s < history.end_s:
            batches = [
                read_logs(ExportLogsServiceRequest.FromString(body), trainers, "UTC")
                if path == "/v1/logs"
                else read_metrics(ExportMetricsServiceRequest.FromString(body))
                for path, body in collectors.requests(now_s, now_s + tick_s)
            ]
            for written in [writer.submit(batch) for batch in batches]:
                written.result()
            now_s += tick_s
            failed = analyst.run_pass(round(now_s * 1e6)).failed
            revisions = evaluator.evaluate(round(now_s * 1e6))
            if failed or evaluator.failures:
                raise RuntimeError(failed or evaluator.failures)
            yield from (revision.notice for revision in revisions if revision.notice)


@dataclass
class Planted:
    incident: Incident
    end_s: float
    pages: list[Notice] = field(default_factory=list)
    tickets: list[Notice] = field(default_factory=list)
    """The pages about its node, which are another person's work."""


def match(history: History, notices: Sequence[Notice]) -> tuple[list[Planted], list[Notice]]:
    """Each planted incident with its pages, and the pages that none explains."""
    planted: list[Planted] = []
    loops: dict[str, Planted] = {}
    for incident in incidents_of(history):
        if incident.kind == "crash_loop" and incident.job_id in loops:
            loops[incident.job_id].end_s = incident.end_s
            continue
        planted.append(Planted(incident, incident.end_s))
        if incident.kind == "crash_loop":
            loops[incident.job_id] = planted[-1]
    stray = []
    for notice in (one for one in notices if one.kind == "opened"):
        subject, at_s = notice.subject, notice.time_us / 1e6
        causes = [
            one
            for one in planted
            if (one.incident.start_s - 15 <= at_s or _names_its_ranks(notice, one.incident))
            and at_s <= one.end_s + MARGIN_S
            and (
                one.incident.job_id == subject.job_id
                or (one.incident.kind in OF_A_NODE and subject.host in one.incident.hosts)
            )
        ]
        if not causes:
            stray.append(notice)
        else:
            (causes[-1].tickets if subject.host else causes[-1].pages).append(notice)
    return planted, stray


def _names_its_ranks(notice: Notice, incident: Incident) -> bool:
    """A replay dates a straggler from its finding's start, which can be before it was planted."""
    return notice.symptom == "Straggler" and list(notice.suspects.ranks) == incident.ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, kind, default in (("gpus", int, 4096), ("days", float, 7), ("seed", int, 1000)):
        parser.add_argument(f"--{flag}", type=kind, default=default)
    parser.add_argument("--tick", type=float)
    flags = parser.parse_args()
    history = fleet(flags.seed, flags.gpus, flags.days)
    with tempfile.TemporaryDirectory() as folder:
        if flags.tick:
            notices = list(lived(history, STEADY, Path(folder), flags.tick, read_settings()))
        else:
            notices = replayed(history, STEADY, Path(folder))
    sys.exit(report(history, notices))


def report(history: History, notices: Sequence[Notice]) -> bool:
    """Whether anything is amiss."""
    planted, stray = match(history, notices)
    by_kind = defaultdict(list)
    for one in planted:
        if one.pages or one.incident.start_s < history.end_s - MARGIN_S:
            by_kind[one.incident.kind].append(one)
    print("| Planted | Times | Paged once | More | Not | By | Median s | Longest s | Node's own |")
    print("|---" * 9 + "|")
    for kind, own in sorted(by_kind.items(), key=lambda item: (item[0] in NO_RULE, item[0])):
        counts = [min(len(one.pages), 2) for one in own]
        delays_s = [one.pages[0].time_us / 1e6 - one.incident.start_s for one in own if one.pages]
        rules = ", ".join(sorted({page.alertname for one in own for page in one.pages}))
        times = [f"{of(delays_s):,.0f}" if delays_s else "" for of in (statistics.median, max)]
        cells = (
            len(own),
            *map(counts.count, (1, 2, 0)),
            rules,
            *times,
            sum(len(one.tickets) for one in own),
        )
        print(f"| `{kind}`{' (no rule)' * (kind in NO_RULE)} | {' | '.join(map(str, cells))} |")
    troubled = {one.incident.job_id for one in planted}
    print(
        f"\n{len(history.runs) - len(troubled):,} healthy jobs; {len(stray)} pages for no incident."
    )
    wrong = [
        one
        for kind, own in by_kind.items()
        for one in own
        if len(one.pages) > 1 or not (one.pages or kind in NO_RULE)
    ]
    for one in wrong:
        print(
            one.incident.kind,
            one.incident.job_id,
            one.incident.slowdown,
            [p.headline for p in one.pages],
            file=sys.stderr,
        )
    for notice in stray:
        print("stray", notice.headline, file=sys.stderr)
    return bool(wrong or stray)


if __name__ == "__main__":
    main()
