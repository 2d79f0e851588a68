"""A cause of loss, and the words shared by all kinds."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

# Grades of evidence, not probabilities.
DIRECT, INDIRECT, WEAK = 0.9, 0.6, 0.3
_MAX_NAMED = 8


@dataclass
class Finding:
    kind: str
    summary: str
    action: str
    confidence: float
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)
    start_us: int | None = None
    end_us: int | None = None
    cost_gpu_hours: float | None = None
    evidence: list[str] = field(default_factory=list)
    slowdown: float | None = None
    lost_gpu_hours_per_hour: float | None = None
    restart_pays: bool | None = None
    restart_pays_after_s: float | None = None
    attempt: int | None = None
    fault_id: str | None = None


def short_id(*identity: object) -> str:
    return hashlib.blake2b(repr(identity).encode(), digest_size=5).hexdigest()


def finding_ids(job_id: str, findings: Sequence[Finding]) -> list[str]:
    """Each stays the same while its job runs on, and its times and price move."""
    ids = [""] * len(findings)
    seen: Counter[str] = Counter()
    for at, one in sorted(enumerate(findings), key=lambda pair: pair[1].start_us or 0):
        identity = short_id(job_id, one.kind, one.ranks, one.hosts)
        seen[identity] += 1
        ids[at] = short_id(identity, seen[identity])
    return ids


def name_ranks(ranks: Sequence[int]) -> str:
    """`rank 3`, or `ranks 3, 4 and 9`."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > _MAX_NAMED:
        listed = ", ".join(map(str, ranks[:_MAX_NAMED]))
        return f"ranks {listed} and {len(ranks) - _MAX_NAMED:,} more"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"
