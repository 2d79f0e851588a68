"""A node that somebody must take out of service."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import structs

from flopledger.alerts.rules.base import Expiry, Rule, Seconds, us
from flopledger.alerts.scene import Row, Scene
from flopledger.alerts.symptoms import Symptom
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import short_host
from flopledger.sql.clauses import time_sql

_SAME_FAILURE_US = 300 * US_PER_S


class _NodeRule(Rule, frozen=True, kw_only=True):
    resolve_after_s: Seconds = 0
    expire_after_s: Expiry = 7 * 86_400

    def of_node(
        self, scene: Scene, host: str, row: Row, due_us: int, until_us: int | None, is_live: bool
    ) -> Symptom:
        return self.symptom(
            scene.node(host),
            since_us=row["start_us"] or due_us,
            due_us=due_us,
            until_us=until_us,
            seen_us=row["end_us"] or due_us,
            summary=row["summary"],
            action="",
            evidence=tuple(row["evidence"]),
            suspects=structs.replace(scene.suspects(row, [host]), reason=""),
            lost_gpu_hours_per_hour=scene.gpus_of(host),
            is_live=is_live or scene.is_replay,
        )

    def oldest_us(self, scene: Scene) -> int:
        return scene.since_us - 2 * us(self.expire_after_s)


class GpuFault(_NodeRule, frozen=True, kw_only=True):
    includes_warnings: bool = False

    PRECEDENCE: ClassVar[int] = 4

    def find(self, scene: Scene) -> Iterator[Symptom]:
        severities = "('critical', 'warning')" if self.includes_warnings else "('critical')"
        for fault in scene.rows(
            f"SELECT * FROM faults WHERE severity IN {severities} AND blame != 'application' "
            "AND host IS NOT NULL AND start IS NOT NULL "
            f"AND coalesce(end, start) >= {time_sql(max(self.oldest_us(scene), 0))}"
        ):
            times_us = fault["start_us"], fault["repaired_us"]
            yield self.of_node(scene, fault["host"], fault, *times_us, fault["is_live"])


class LemonNode(_NodeRule, frozen=True, kw_only=True):
    PRECEDENCE: ClassVar[int] = 5

    def find(self, scene: Scene) -> Iterator[Symptom]:
        sql = "SELECT * FROM findings WHERE kind = 'lemon_node' AND end IS NOT NULL"
        for finding in scene.rows(sql):
            last_us = finding["end_us"]
            if last_us < self.oldest_us(scene):
                continue
            for host in finding["hosts"]:
                name = short_host(host)
                is_live = any(
                    run.job["is_live"] and abs(attempt["end_us"] - last_us) < _SAME_FAILURE_US
                    for run, attempt in scene.holders.get(name, ())
                )
                # The reboot that follows each of its failures is no cure, but a later repair is.
                repairs_us = (
                    outage["end_us"]
                    for outage in scene.outages.get(name, ())
                    if outage["end_us"] and outage["start_us"] > last_us + _SAME_FAILURE_US
                )
                until_us = min(repairs_us, default=None)
                yield self.of_node(scene, host, finding, last_us, until_us, is_live)
