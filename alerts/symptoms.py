"""What a rule reports. Times are epoch microseconds."""

from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from flopledger.alerts.wording import clipped, listed

Severity = Literal["critical", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


class Subject(Struct, frozen=True, omit_defaults=True):
    """A job, a node, or with neither the whole of what one rule watches."""

    job_id: str | None = None
    host: str | None = None
    cluster: str | None = None
    user: str | None = None
    team: str | None = None
    rule: str | None = None

    @property
    def key(self) -> str:
        if self.job_id is not None:
            return f"job {self.job_id}"
        return f"node {self.host}" if self.host else f"rule {self.rule} {self.cluster or ''}"


class Suspects(Struct, frozen=True, omit_defaults=True):
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    reason: str = ""
    remedy: str = ""
    commands: tuple[str, ...] = ()
    """Those of the remedy that take the hosts out of service."""

    def __bool__(self) -> bool:
        return bool(self.ranks or self.hosts or self.gpus)

    @property
    def text(self) -> str:
        kinds = (("rank", self.ranks), ("host", self.hosts), ("GPU", self.gpus))
        named = (f"{kind}{'s' * (len(own) > 1)} {listed(own, 4)}" for kind, own in kinds if own)
        return clipped("; ".join(named), 300)


class Symptom(Struct, frozen=True, kw_only=True):
    """One episode. It is active from `due_us` to `until_us`, in history as in the present."""

    rule: str
    subject: Subject
    severity: Severity
    precedence: int
    """Among symptoms of one severity, the lowest speaks for the incident."""
    since_us: int
    due_us: int
    until_us: int | None = None
    seen_us: int
    """Its latest evidence. One that is long past opens no incident."""
    summary: str
    action: str
    evidence: tuple[str, ...] = ()
    suspects: Suspects = Suspects()
    lost_gpu_hours_per_hour: float | None = None
    is_live: bool = True
    needs_progress: bool
    """Only progress clears it. Otherwise the rule reports it until there is evidence of its end."""
    hold_us: int
    """How long that must last."""
    expiry_us: int

    def is_active(self, now_us: int) -> bool:
        return self.due_us <= now_us and (self.until_us is None or now_us < self.until_us)

    @property
    def gravity(self) -> tuple[int, int]:
        """Lowest is gravest."""
        return SEVERITIES.index(self.severity), self.precedence


class Condition(NamedTuple):
    """What is known of a subject at one time, apart from its symptoms."""

    progress_us: int = 0
    is_running: bool = False
    orderly_end: str | None = None
