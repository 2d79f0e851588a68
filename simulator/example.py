"""The run that `make demo` reports on: a hang, a restart, and then a slow rank.

Usage: python -m flopledger.simulator.example FOLDER
"""

import sys
from pathlib import Path

from flopledger.simulator.faults import Fault
from flopledger.simulator.files import write_files
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.recording import Recording
from flopledger.simulator.truth import Truth, truth_of

JOB_ID = "48213"
CRASHED_RANK = 19
SLOW_RANK = 29
JOB = Job(
    Layout(tensor=2, data=16, microbatches=2, blocks=1),
    steps=300,
    faults=(
        Fault("hang", rank=CRASHED_RANK, step=138),
        Fault("slow_rank", 0.25, SLOW_RANK, attempt=2),
    ),
    step_s=14,
    checkpoint_every=100,
    job_id=int(JOB_ID),
    name="simulated-llama-8b",
)
_RECORDING = Recording(("inspector", "flight_recorder", "trainer_log", "sacct"), lost_share=0.02)


def write_example(folder: Path) -> Truth:
    run = simulate(JOB)
    write_files(run, folder, _RECORDING)
    return truth_of(run)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if any(Path(sys.argv[1]).glob("*")):
        sys.exit(f"{sys.argv[1]} is not empty")
    write_example(Path(sys.argv[1]))
    print(f"Wrote a simulated run to {sys.argv[1]}.\n", file=sys.stderr)
