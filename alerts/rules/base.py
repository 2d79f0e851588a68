"""What every rule has. Its fields are its settings."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from flopledger.alerts.scene import Run, Scene
from flopledger.alerts.symptoms import Severity, Subject, Symptom
from flopledger.core.frames import US_PER_S

_YEAR_S = 365 * 86_400
Seconds = Annotated[float, Meta(ge=0, le=_YEAR_S)]
Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0)]
Expiry = Annotated[float, Meta(ge=3600, le=_YEAR_S)]


def us(seconds: float) -> int:
    return round(seconds * US_PER_S)


class Rule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    enabled: bool = True
    severity: Severity = "warning"
    resolve_after_s: Seconds = 60
    expire_after_s: Expiry = 86_400

    PRECEDENCE: ClassVar[int]
    """Of two symptoms of one severity, the lower speaks for the incident."""
    NEEDS_PROGRESS: ClassVar[bool] = False

    def find(self, scene: Scene) -> Iterator[Symptom]:
        raise NotImplementedError

    def reach_s(self) -> float:
        """How far before a symptom is due its evidence can lie."""
        return 0

    def symptom(self, subject: Subject, **fields: Any) -> Symptom:
        return Symptom(
            rule=self.name,
            subject=subject,
            severity=self.severity,
            precedence=self.PRECEDENCE,
            hold_us=us(self.resolve_after_s),
            expiry_us=us(self.expire_after_s),
            **{"needs_progress": self.NEEDS_PROGRESS, **fields},
        )


class JobRule(Rule, frozen=True, kw_only=True):
    min_gpus: Count = 0

    NEEDS_PROGRESS: ClassVar[bool] = True

    def find(self, scene: Scene) -> Iterator[Symptom]:
        for run in scene.runs.values():
            if (run.job["gpus"] or 0) >= self.min_gpus:
                yield from self.of_job(run, scene)

    def of_job(self, run: Run, scene: Scene) -> Iterator[Symptom]:
        raise NotImplementedError
