"""The rows of `faults` and their findings. Only a fault whose case has changed is worded anew."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import polars as pl

from flopledger.analytics.findings import Finding, short_id
from flopledger.analytics.health.fault import Fault
from flopledger.core.frames import TEXT, Table
from flopledger.core.health import FAULTS, FLEET_FINDINGS
from flopledger.core.hosts import short_host
from flopledger.core.places import Places
from flopledger.core.xids import Blame, Severity

Row = dict[str, Any]


class Toll(NamedTuple):
    jobs: tuple[str, ...] = ()
    attempts_ended: int = 0
    lost_gpu_hours: float | None = None


class FaultCase(NamedTuple):
    fault: Fault
    toll: Toll
    repaired_us: int | None
    is_live: bool
    place_signature: int


class FaultRows:
    def __init__(self) -> None:
        self.faults, self.findings = FAULTS.empty(), FLEET_FINDINGS.empty()
        self._cases: dict[str, FaultCase] = {}

    def update(self, cases: Sequence[FaultCase], places: Places) -> None:
        """`cases` are those of all faults, in the order of their rows."""
        earlier, now = self._cases, {case.fault.fault_id: case for case in cases}
        new = {key: _rows(one, places) for key, one in now.items() if earlier.get(key) != one}
        ids = pl.DataFrame({"fault_id": list(now)}, {"fault_id": TEXT})

        def merged(table: Table, old: pl.DataFrame, rows: list[Row]) -> pl.DataFrame:
            kept = old.filter(~pl.col("fault_id").is_in(list(new)))
            both = pl.concat([kept, table.from_rows(rows)])
            return both.join(ids, on="fault_id", maintain_order="right")

        self.faults = merged(FAULTS, self.faults, [row for row, _ in new.values()])
        self.findings = merged(FLEET_FINDINGS, self.findings, [f for _, f in new.values() if f])
        self._cases = now


def _rows(case: FaultCase, places: Places) -> tuple[Row, Row | None]:
    """Its row, and its finding if no job has one for it and it is worth one."""
    fault, toll, repaired_us, is_live, _ = case
    finding, meaning, host = fault.finding(places), fault.meaning, fault.host(places)
    row = finding_row(fault.fault_id, finding) | toll._asdict()
    row |= {name: getattr(fault, name) for name in ("kind", "code", "records", "is_standing")}
    row |= {
        "host": host and short_host(host),
        "gpus": list(fault.gpus),
        "codes": list(fault.codes),
        "jobs": list(toll.jobs),
        "blame": meaning.blame.value,
        "severity": meaning.severity.value,
        "is_live": is_live,
        "repaired": min(filter(None, (repaired_us, fault.recovered_us)), default=None),
    }
    is_routine = meaning.severity is Severity.INFO and meaning.blame is not Blame.APPLICATION
    return row, None if toll.jobs or is_routine else finding_row(fault.fault_id, finding)


def finding_row(key: str, finding: Finding) -> Row:
    return asdict(finding) | {
        "finding_id": short_id(key),
        "start": finding.start_us,
        "end": finding.end_us,
    }
