"""How long a job may go without progress. The `JobStalled` rule sets it, and the analysis obeys."""

import json
from dataclasses import asdict, dataclass
from typing import Self


@dataclass(frozen=True)
class Patience:
    min_s: float = 30
    gaps: float = 3
    """Usual gaps between logged steps."""
    startup_s: float = 1800
    pause_s: float = 600
    """For a checkpoint or evaluation that is known to be due, however short the earlier ones."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))
