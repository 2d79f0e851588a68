"""A user's rule: each row of a query is a symptom."""

import math
import re
from collections.abc import Iterator
from typing import Any, ClassVar

import orjson
from msgspec import structs

from flopledger.alerts.rules.base import Rule, Seconds, us
from flopledger.alerts.scene import Row, Scene, subject_of
from flopledger.alerts.symptoms import Subject, Suspects, Symptom
from flopledger.alerts.wording import moment
from flopledger.core.errors import FlopledgerError
from flopledger.core.hosts import short_host
from flopledger.sql.limits import Limits
from flopledger.sql.read_only import Reader

LIMITS = Limits(seconds=10, rows=1000, result_mb=8, threads=2)
_OF_THE_SUBJECT = ("job_id", "host", "cluster")
_KNOWN = (*_OF_THE_SUBJECT, "summary", "action", "lost_gpu_hours_per_hour")


class OwnRule(Rule, frozen=True, kw_only=True):
    sql: str
    for_s: Seconds = 0

    PRECEDENCE: ClassVar[int] = 20

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", self.name, re.ASCII):
            raise ValueError("its name must be one word of at most 64 letters, digits and _")

    @property
    def can_be_replayed(self) -> bool:
        return bool(re.search(r"\{\s*now\s*:", self.sql))

    def check(self, reader: Reader, now_us: int) -> None:
        """Plan the query without running it."""
        self._ask(reader, f"DESCRIBE ({self.sql.strip().rstrip(';')}\n)", now_us)

    def rows(self, reader: Reader, now_us: int) -> list[Row]:
        return self._ask(reader, self.sql, now_us)

    def _ask(self, reader: Reader, sql: str, now_us: int) -> list[Row]:
        parameters = {"now": f"{moment(now_us):%Y-%m-%d %H:%M:%S}"}
        settings = {
            "session_timezone": "UTC",
            "output_format_json_quote_64bit_integers": "0",
            "output_format_json_validate_utf8": "1",
        }
        answer = reader.run(sql, "JSONEachRow", parameters, settings)
        if answer.output_format != "JSONEachRow":
            raise FlopledgerError("its query must have no FORMAT clause")
        return [orjson.loads(line) for line in answer.body.splitlines()]


class Watcher:
    """Remembers since when each row has been there."""

    def __init__(self, rule: OwnRule) -> None:
        self.rule = rule
        self._since_us: dict[str, int] = {}

    def symptoms(self, reader: Reader, scene: Scene, now_us: int) -> list[Symptom]:
        found = list(self._read(self.rule.rows(reader, now_us), scene, now_us))
        keys = {symptom.subject.key for symptom in found}
        self._since_us = {key: self._since_us.get(key, now_us) for key in keys}
        return [self._dated(symptom) for symptom in found]

    def _dated(self, symptom: Symptom) -> Symptom:
        since_us = self._since_us[symptom.subject.key]
        return structs.replace(symptom, since_us=since_us, due_us=since_us + us(self.rule.for_s))

    def _read(self, rows: list[Row], scene: Scene, now_us: int) -> Iterator[Symptom]:
        jobs = scene.jobs_named({name for row in rows if (name := _text(row, "job_id"))})
        for row in rows:
            job_id, host, cluster = (_text(row, name) for name in _OF_THE_SUBJECT)
            job = jobs.get(job_id or "")
            if job:
                subject = subject_of(job)
            elif job_id:
                subject = Subject(job_id=job_id, cluster=cluster)
            elif host:
                subject = Subject(
                    host=short_host(host), cluster=cluster or scene.node(host).cluster
                )
            else:
                subject = Subject(cluster=cluster, rule=self.rule.name)
            others = [f"{name} = {value}" for name, value in row.items() if name not in _KNOWN]
            yield self.rule.symptom(
                subject,
                since_us=now_us,
                due_us=now_us,
                seen_us=now_us,
                summary=_text(row, "summary") or f"{', '.join(others) or 'Its query has a row'}.",
                action=_text(row, "action") or "",
                evidence=tuple(others),
                suspects=Suspects(hosts=(host,)) if job_id and host else Suspects(),
                lost_gpu_hours_per_hour=_number(row.get("lost_gpu_hours_per_hour")),
                is_live=scene.is_replay or not job or job["is_live"],
            )


def _text(row: Row, name: str) -> str | None:
    return None if row.get(name) in (None, "") else str(row[name])


def _number(value: Any) -> float | None:
    if value is not None and not isinstance(value, int | float):
        raise FlopledgerError("its column lost_gpu_hours_per_hour must be a number")
    return None if value is None or not math.isfinite(value) else float(value)
