"""What a pass pays for the history that is never shelved: lone logs, trainer states and faults."""

import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from fleet_year import NODES, YEAR_S
from history import FEW_JOBS, build, passes, show_passes

from flopledger.core.frames import S_PER_DAY
from flopledger.simulator.formats.megatron_log import MegatronLog

from harness import FLOPLEDGER, HEADER, parser, run

FROM_S = 1_700_000_000
XIDS = (13, 31, 43, 79, 94)


def write_logs(folder: Path, count: int) -> int:
    """Each of these gives the number of jobs that its files make."""
    for number in range(count):
        log, start_s = MegatronLog(batch=512, last_step=20), FROM_S + number * 1000
        log.launch(start_s, 64)
        for step in range(1, 21):
            log.step(step, start_s + 60 + 8 * step, 8)
        log.write(folder / f"run-{number:x}x.log")
    return count


def write_states(folder: Path, count: int) -> int:
    chance = random.Random(1)
    for number in range(count):
        steps = range(10, 2001, 10)
        losses = [{"step": n, "loss": round(1 + 50 / n + chance.random() / 5, 4)} for n in steps]
        ending = {"step": 2000, "train_runtime": 1000 + number}
        state = {"global_step": 2000, "max_steps": 2000, "log_history": [*losses, ending]}
        (own := folder / f"run-{number:x}x").mkdir()
        (own / "trainer_state.json").write_text(json.dumps(state))
    return count


def write_faults(folder: Path, count: int) -> int:
    chance, until_s = random.Random(1), time.time() - S_PER_DAY
    with (folder / "kern.log").open("w") as file:
        for at_s in sorted(until_s - chance.randrange(YEAR_S) for _ in range(count)):
            stamp, host = datetime.fromtimestamp(at_s, UTC), f"gpu{chance.randrange(NODES):04}"
            xid = f"NVRM: Xid (PCI:0000:9b:00): {chance.choice(XIDS)}, pid=1"
            print(f"{stamp:%FT%T}Z {host} kernel: {xid}", file=file)
    return 0


HISTORIES: dict[str, tuple[Callable[[Path, int], int], int]] = {
    "logs of no scheduler's jobs": (write_logs, 1000),
    "trainer states": (write_states, 200),
    "faults": (write_faults, 20_000),
}


def main() -> None:
    flags = parser(__doc__).parse_args()
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        build(small := Path(scratch, "small"), FEW_JOBS)
        few = passes(shutil.copytree(small, Path(scratch, "few"), symlinks=True), FEW_JOBS)
        for number, (name, (write, usual)) in enumerate(HISTORIES.items()):
            store = shutil.copytree(small, Path(scratch, str(number)), symlinks=True)
            (files := store.with_suffix(".files") / "far" / "off").mkdir(parents=True)
            jobs = write(files, count := round(usual * flags.scale))
            run(FLOPLEDGER, "import", files, "--tz", "UTC", "--store", store)
            show_passes(f"{count:,} {name}", passes(store, FEW_JOBS + jobs), few)


if __name__ == "__main__":
    main()
