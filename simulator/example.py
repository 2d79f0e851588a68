"""The run that `make demo` reports on: a crash, a restart, and a slow rank on the new host.

Usage: python -m flopledger.simulator.example FOLDER
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from flopledger.simulator.megatron_log import MegatronLog, stamp
from flopledger.simulator.nccl_files import host_of, recorder_entry, write_dump, write_inspector
from flopledger.simulator.ranks import Layout, Ranks

JOB_ID = "48213"
CRASHED_RANK = 19
SLOW_RANK = 21
_LAYOUT = Layout(tensor=2, replicas=16)
_SUBMIT_S = 1_790_000_000
_COMPUTE_S = 14.0
_SLOWNESS = 1.25
_BATCH = 512
_LAST_STEP, _CRASH_AFTER_STEP, _SAVE_EVERY = 300, 137, 100
_STARTUP_S, _LOAD_S, _SAVE_S, _TIMEOUT_S, _QUEUE_S, _TEARDOWN_S = 95, 24, 31, 600, 240, 12


@dataclass
class Truth:
    """What was planted, for tests to hold the report against."""

    seconds: defaultdict[str, float]
    """Of one GPU, by ledger entry. `steps` is productive and straggler time together."""
    repeated_steps: int


def _replacement_host(rank: int) -> str:
    return host_of(rank).replace(host_of(CRASHED_RANK), "gpu-07")


def write_example(folder: Path) -> Truth:
    log = MegatronLog(_BATCH, _LAST_STEP)
    resumed_from = _CRASH_AFTER_STEP // _SAVE_EVERY * _SAVE_EVERY
    truth = Truth(defaultdict(float), _CRASH_AFTER_STEP - resumed_from)
    traces = folder / f"nccl-inspector-{JOB_ID}"

    first_start_s = _SUBMIT_S + _QUEUE_S
    first = _launch(log, truth, first_start_s, loaded_step=0)
    _train(first, log, truth, range(1, _CRASH_AFTER_STEP + 1), kept_to=resumed_from)
    write_inspector(traces, first.operations, first_pid=4000, lost_share=0.02)
    _write_dumps(folder / "flight-recorder", first.now_s)
    log.lines.append("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(ALLREDUCE)")
    first_end_s = round(first.now_s + _TIMEOUT_S)
    truth.seconds["stall"] += first_end_s - first.now_s

    second_start_s = first_end_s + _QUEUE_S
    second = _launch(log, truth, second_start_s, loaded_step=resumed_from)
    second.work = lambda rank: _SLOWNESS if rank == SLOW_RANK else 1.0
    _train(second, log, truth, range(resumed_from + 1, _LAST_STEP + 1), kept_to=_LAST_STEP)
    write_inspector(
        traces, second.operations, first_pid=9000, lost_share=0.02, hosts=_replacement_host
    )
    log.mark("after training is done", second.now_s)
    truth.seconds["teardown"] += _TEARDOWN_S

    log.write(folder / f"slurm-{JOB_ID}.out")
    attempts = (
        ("NODE_FAIL", _SUBMIT_S, first_start_s, first_end_s, "gpu-[01-04]"),
        (
            "COMPLETED",
            first_end_s,
            second_start_s,
            round(second.now_s + _TEARDOWN_S),
            "gpu-[01-02,04,07]",
        ),
    )
    rows = ["JobID|JobName|State|Submit|Start|End|NodeList|AllocTRES"]
    for state, *times_s, hosts in attempts:
        times = "|".join(stamp(time_s, "%Y-%m-%dT%H:%M:%S") for time_s in times_s)
        gpus = f"gres/gpu:h100={_LAYOUT.ranks},gres/gpu={_LAYOUT.ranks}"
        rows.append(f"{JOB_ID}|simulated-llama-8b|{state}|{times}|{hosts}|{gpus},node=4")
    (folder / "sacct.txt").write_text("\n".join(rows) + "\n")
    return truth


def _launch(log: MegatronLog, truth: Truth, start_s: float, loaded_step: int) -> Ranks:
    now_s = start_s + _STARTUP_S
    truth.seconds["startup"] += _STARTUP_S
    log.launch(now_s, _LAYOUT.ranks)
    if loaded_step:
        now_s += _LOAD_S
        truth.seconds["restore"] += _LOAD_S
        log.load(loaded_step, now_s, _LOAD_S)
    log.mark("before the start of training step", now_s)
    return Ranks(_LAYOUT, now_s, _COMPUTE_S, seed=1 + loaded_step)


def _train(ranks: Ranks, log: MegatronLog, truth: Truth, steps: range, kept_to: int) -> None:
    for step in steps:
        began_s = ranks.now_s
        ranks.step()
        log.step(step, ranks.now_s, ranks.now_s - began_s, loss=2 + 9 / step**0.5)
        truth.seconds["steps" if step <= kept_to else "lost_work"] += ranks.now_s - began_s
        if step % _SAVE_EVERY == 0:
            ranks.pause(_SAVE_S)
            truth.seconds["checkpoint"] += _SAVE_S
            log.save(step, _SAVE_S)


def _write_dumps(folder: Path, time_s: float) -> None:
    """The crashed rank never enters the next step's collective, in which all the others wait."""
    everyone = range(_LAYOUT.ranks)
    done = recorder_entry("0", _CRASH_AFTER_STEP, time_s - 1, finished=True)
    waiting = recorder_entry("0", _CRASH_AFTER_STEP + 1, time_s)
    for rank in everyone:
        entries = [done] if rank == CRASHED_RANK else [done, waiting]
        write_dump(folder / f"nccl_trace_rank_{rank}", {"0": everyone}, entries)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_example(Path(sys.argv[1]))
    print(f"Wrote a simulated run to {sys.argv[1]}.\n", file=sys.stderr)
