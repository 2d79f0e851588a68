"""The ledger of `train.py` by its own clock, in seconds for each rank. It uses none of flopledger.

python examples/torchrun/own_clock.py build/small-gpt [SLOW_RANK]
"""

import json
import sys
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

Row = dict[str, Any]


def own_ledger(folder: Path, slow_rank: int | None) -> dict[str, Any]:
    lines = (line for file in folder.glob("*.clock") for line in file.read_text().splitlines())
    rows = sorted(map(json.loads, lines), key=lambda row: row["end_s"])
    attempts = [
        [r for r in rows if r["attempt"] == n] for n in sorted({r["attempt"] for r in rows})
    ]
    firsts = [min(row["step"] for row in own if row["what"] == "step") for own in attempts]
    seconds: Counter[str] = Counter()
    redone = 0
    for own, resumed_at in zip(attempts, [*firsts[1:], None], strict=True):
        redone += _book(seconds, own, resumed_at, slow_rank)
    return {"ledger": dict(seconds), "repeated_steps": redone, "length_s": sum(seconds.values())}


def _book(seconds: Counter[str], rows: list[Row], resumed_at: int | None, slow: int | None) -> int:
    """Rank 0's time, from the first rank's start to the last one's end. Returns the steps lost."""
    lead = [row for row in rows if row["rank"] == 0]
    steps = [row for row in lead if row["what"] == "step"]
    # The job waits for its slowest loader.
    waits = {
        step["step"]: max(
            _length(r) for r in rows if (r["what"], r["step"]) == ("data_wait", step["step"])
        )
        for step in steps
    }
    phases = [row for row in lead if row["what"] in ("checkpoint", "restore", "eval")]
    for phase in phases:
        seconds[phase["what"]] += _length(phase)

    def outside_phases(from_s: float, to_s: float) -> float:
        return to_s - from_s - sum(_length(p) for p in phases if from_s < p["end_s"] <= to_s)

    edges_s = [next(row["start_s"] for row in lead if row["what"] == "data_wait")]
    edges_s += [step["end_s"] for step in steps]
    work = {
        step["step"]: outside_phases(*edges_s[at : at + 2]) - waits[step["step"]]
        for at, step in enumerate(steps)
    }
    warm_up_s = max(work[steps[0]["step"]] - median(work.values()), 0)
    work[steps[0]["step"]] -= warm_up_s
    seconds["startup"] += outside_phases(rows[0]["start_s"], edges_s[0]) + warm_up_s
    seconds["data_wait"] += sum(waits.values())
    seconds["stall" if resumed_at else "teardown"] += outside_phases(edges_s[-1], rows[-1]["end_s"])
    lost = [step for step in work if resumed_at and step >= resumed_at]
    for step, work_s in work.items():
        late_s = 0 if slow is None or step in lost else _lateness(rows, step, slow)
        seconds["lost_work" if step in lost else "productive"] += work_s - late_s
        seconds["straggler"] += late_s
    return len(lost)


def _lateness(rows: list[Row], step: int, slow: int) -> float:
    ready = {r["rank"]: r["end_s"] for r in rows if (r["what"], r["step"]) == ("ready", step)}
    return float(max(ready.pop(slow) - median(ready.values()), 0))


def _length(row: Row) -> float:
    return float(row["end_s"] - row["start_s"])


if __name__ == "__main__":
    slow_rank = int(sys.argv[2]) if len(sys.argv) > 2 else None
    print(json.dumps(own_ledger(Path(sys.argv[1]), slow_rank), indent=2))
