"""A source that has stopped, so that the quiet of the other rules means nothing."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, NamedTuple

from msgspec import Meta, structs

from flopledger.alerts.rules.base import Rule, Seconds, us
from flopledger.alerts.scene import Run, Scene, ended_us
from flopledger.alerts.symptoms import Subject, Suspects, Symptom
from flopledger.alerts.wording import clock, listed
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import short_host
from flopledger.sql.clauses import time_sql

_TOGETHER_US = 120 * US_PER_S
_BOOT_US = 600 * US_PER_S
_MISSED_SCRAPES = 3
_ON_THE_NODE = "Check the node, its collector and its GPU exporter: `flopledger doctor`."
_ON_THE_WAY = "Check the way from the collectors to the service: `flopledger doctor`."
_PAST_GAPS = """
SELECT g.host AS host, gap.1 AS start, gap.2 AS end, usual_s FROM (
    SELECT gpu, arraySort(groupArray(assumeNotNull(time))) AS times,
        arrayZip(arrayPopBack(times), arrayPopFront(times)) AS pairs,
        arrayMap(p -> (p.1, p.2, dateDiff('second', p.1, p.2)), pairs) AS gaps,
        arrayAvg(one -> one.3, gaps) AS usual_s,
        arrayFilter(one -> one.3 > greatest({for_s}, {scrapes} * usual_s), gaps) AS long
    FROM gpu_metrics WHERE time >= {since} AND gpu IN (SELECT gpu FROM sampled) GROUP BY gpu
) AS m ARRAY JOIN long AS gap JOIN sampled AS g ON m.gpu = g.gpu
"""
_SAMPLED = "SELECT min(p.gpu) AS gpu, host FROM gpus AS p WHERE host IS NOT NULL GROUP BY host"


class _Gap(NamedTuple):
    """In one node's GPU metrics."""

    since_us: int
    due_us: int
    until_us: int | None
    host: str


class TelemetrySilent(Rule, frozen=True, kw_only=True):
    for_s: Seconds = 120
    nodes_for_one_incident: Annotated[int, Meta(ge=2)] = 4

    PRECEDENCE: ClassVar[int] = 10

    def find(self, scene: Scene) -> Iterator[Symptom]:
        # Nothing came while the service was down, so at first it only keeps incidents open.
        has_listened = scene.now_us >= scene.listening_since_us + us(self.for_s)
        of_nodes = list(self._of_nodes(scene))
        outages_us = [symptom.since_us for symptom in of_nodes if symptom.subject.rule]
        of_jobs = [
            symptom
            for run in scene.runs.values()
            for symptom in self._of_job(run)
            if all(abs(symptom.since_us - at_us) > 2 * _TOGETHER_US for at_us in outages_us)
        ]
        for symptom in (*of_nodes, *of_jobs):
            yield structs.replace(symptom, is_live=has_listened)

    def _of_nodes(self, scene: Scene) -> Iterator[Symptom]:
        # Nodes that stop together fall due a scrape apart, and must be seen as one from the first.
        soon_us = scene.now_us + us(self.for_s / 2)
        gaps = [
            g
            for g in sorted(self._gaps(scene), key=lambda g: g.since_us)
            if g.due_us <= soon_us and not _is_down(g, scene)
        ]
        held: dict[tuple[str, int | None], list[_Gap]] = defaultdict(list)
        for together in _begun_together(gaps):
            holders = [_holder(gap, scene) for gap in together]
            is_one_job = len(set(holders)) == 1 and None not in holders
            if len(together) >= self.nodes_for_one_incident and not is_one_job:
                clusters = {scene.node(gap.host).cluster for gap in together}
                cluster = clusters.pop() if len(clusters) == 1 else None
                yield self._of_gaps(Subject(cluster=cluster, rule=self.name), together)
                continue
            for gap, job_id in zip(together, holders, strict=True):
                if job_id is None:
                    yield self._of_gaps(scene.node(gap.host), [gap])
                else:
                    # A job's open gaps are one episode; those that ended, one for each start.
                    episode_us = None if gap.until_us is None else together[0].since_us
                    held[job_id, episode_us].append(gap)
        for (job_id, _), own in held.items():
            run = scene.runs[job_id]
            symptom = self._of_gaps(run.subject, own)
            attempt = run.attempt_at(own[-1].since_us)
            ends_us = filter(None, (symptom.until_us, ended_us(attempt) if attempt else None))
            yield structs.replace(
                symptom, until_us=min(ends_us, default=None), needs_progress=bool(run.progress)
            )

    def _gaps(self, scene: Scene) -> Iterator[_Gap]:
        def wait_us(usual_s: float) -> int:
            return us(max(self.for_s, _MISSED_SCRAPES * usual_s))

        for feed in scene.feeds.values():
            since_us, received_us = feed["last_sample_us"], feed["last_received_us"]
            # A provider's metrics come minutes late.
            heard_us = received_us if received_us <= scene.now_us else since_us
            if feed["usual_gap_s"] is not None:
                yield _Gap(since_us, heard_us + wait_us(feed["usual_gap_s"]), None, feed["host"])
        if scene.is_replay:
            since = time_sql(scene.since_us)
            gaps = _PAST_GAPS.format(for_s=self.for_s, scrapes=_MISSED_SCRAPES, since=since)
            for row in scene.rows(f"WITH sampled AS ({_SAMPLED}) {gaps}"):
                due_us = row["start_us"] + wait_us(row["usual_s"])
                yield _Gap(row["start_us"], due_us, row["end_us"], short_host(row["host"]))

    def _of_gaps(self, subject: Subject, gaps: Sequence[_Gap]) -> Symptom:
        hosts, since_us = sorted(gap.host for gap in gaps), gaps[0].since_us
        ends_us = [gap.until_us for gap in gaps]
        named = listed(hosts) if len(hosts) == 1 else f"{len(hosts):,} nodes ({listed(hosts, 4)})"
        return self.symptom(
            subject,
            since_us=since_us,
            due_us=min(gap.due_us for gap in gaps),
            until_us=None if None in ends_us else max(filter(None, ends_us)),
            seen_us=since_us,
            summary=f"No GPU metrics from {named} since {clock(since_us)}.",
            action=_ON_THE_WAY if subject.rule else _ON_THE_NODE,
            suspects=Suspects(hosts=tuple(hosts)) if subject.rule is None else Suspects(),
        )

    def _of_job(self, run: Run) -> Iterator[Symptom]:
        for stretch in run.progress:
            if stretch["silence"] != "unheard":
                continue
            since_us = stretch["heard_us"] or stretch["end_us"]
            doctor = shlex.join(("flopledger", "doctor", f"--job={run.job['job_id']}"))
            yield self.symptom(
                run.subject,
                since_us=since_us,
                due_us=max(stretch["overdue_us"], since_us + us(self.for_s)),
                until_us=stretch["resumed_us"],
                seen_us=since_us,
                summary=f"Its telemetry has been silent since {clock(since_us)}, "
                "so it may be working or hung.",
                action=f"Check its nodes and their collectors: `{doctor}`.",
                suspects=Suspects(hosts=tuple(stretch["silent_hosts"])),
                needs_progress=True,
            )


def _begun_together(gaps: list[_Gap]) -> Iterator[list[_Gap]]:
    group: list[_Gap] = []
    for gap in gaps:
        if group and gap.since_us - group[0].since_us > _TOGETHER_US:
            yield group
            group = []
        group.append(gap)
    if group:
        yield group


def _is_down(gap: _Gap, scene: Scene) -> bool:
    """The scheduler knew of it before it was due, and has not had it back for long."""
    return any(
        outage["start_us"] <= gap.due_us
        and (outage["end_us"] or scene.now_us) + _BOOT_US >= (gap.until_us or scene.now_us)
        for outage in scene.outages.get(gap.host, ())
    )


def _holder(gap: _Gap, scene: Scene) -> str | None:
    """The job that held the node as it went silent."""
    for run, attempt in scene.holders.get(gap.host, ()):
        end_us = ended_us(attempt)
        if attempt["start_us"] <= gap.since_us and (end_us is None or end_us >= gap.due_us):
            return str(run.job["job_id"])
    return None
