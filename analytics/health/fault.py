"""One incident of one node, and its words."""

from dataclasses import dataclass
from functools import cached_property

from flopledger.analytics.findings import DIRECT, INDIRECT, Finding
from flopledger.core.digests import digest_of
from flopledger.core.places import Places
from flopledger.core.remedies import describe, take_out
from flopledger.core.xids import Blame, Meaning, Severity

_MAX_NAMED_GPUS = 4


@dataclass(frozen=True)
class Fault:
    fault_id: str
    node: str
    has_host: bool
    gpus: tuple[str, ...]
    gpu_indices: tuple[int, ...]
    """Empty unless every one is known."""
    kind: str
    code: int | None
    codes: tuple[int, ...]
    meaning: Meaning
    start_us: int | None
    end_us: int | None
    stretches_us: tuple[tuple[int, int], ...]
    """When, between its start and its end, it showed."""
    records: int
    evidence: tuple[str, ...]
    streams: frozenset[int]
    is_logged: bool
    """The kernel logged it, so its start is exact. Telemetry sees it a sample late."""
    is_standing: bool
    recovered_us: int | None

    @property
    def signature(self) -> tuple[object, ...]:
        """When it changes, the jobs that have this fault are redone."""
        return self.fault_id, self.end_us, self.records, self.gpus, self.gpu_indices, self.evidence

    @cached_property
    def digest(self) -> str:
        """Of its signature."""
        return digest_of(self.signature)

    @property
    def label(self) -> str:
        """`Xid 79`, or its kind."""
        if self.code is None:
            return self.kind.replace("_", " ")
        return f"{'SXid' if self.kind == 'sxid' else 'Xid'} {self.code}"

    def host(self, places: Places) -> str | None:
        return places.host_of(self.node, self.start_us) if self.has_host else None

    def summary(self, places: Places) -> str:
        names = [f"GPU {index}" for index in self.gpu_indices]
        names = names or [
            gpu if gpu.startswith("GPU-") else f"GPU {gpu.rpartition('/')[2]}" for gpu in self.gpus
        ]
        where = ", ".join(names) if len(names) <= _MAX_NAMED_GPUS else f"{len(names)} GPUs"
        if self.has_host:
            host = describe(places.locate(self.node, self.start_us))
            where = f"{where} of {host}" if where else host
        opening = "On" if self.code is None else f"{self.label} on"
        return f"{opening} {where or 'a node with no name'}: {self.meaning.title}."

    def action(self, places: Places) -> str:
        if self.meaning.severity is not Severity.CRITICAL:
            return self.meaning.action
        if not self.has_host:
            return f"{self.meaning.action} No input names the node, so there is no drain command."
        removal = take_out([places.locate(self.node, self.start_us)], self.label)
        return f"{self.meaning.action} {removal}"

    def finding(self, places: Places) -> Finding:
        """An application's fault says where it happened, and blames no hardware."""
        is_blamed = self.meaning.blame is not Blame.APPLICATION
        host = self.host(places)
        is_inferred = self.kind == "silent" or self.meaning.blame is Blame.UNKNOWN
        return Finding(
            kind="gpu_fault",
            summary=self.summary(places),
            action=self.action(places),
            confidence=INDIRECT if is_inferred else DIRECT,
            hosts=[host] if host and is_blamed else [],
            gpus=list(self.gpus) if is_blamed else [],
            start_us=self.start_us,
            end_us=self.end_us,
            evidence=list(self.evidence),
            fault_id=self.fault_id,
        )
