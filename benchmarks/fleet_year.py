"""A seeded year of a 2,048-node Slurm cluster, as `sacct -D -P` prints it."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FIELDS = (
    "JobID|JobIDRaw|Cluster|User|Account|State|ExitCode|Submit|Start|End|ElapsedRaw|Timelimit|"
    "NodeList|AllocTRES|JobName"
)
NODES, YEAR_S = 2048, 365 * 86_400
_SIZES = (1,) * 10 + (2, 2, 2, 4, 4, 8, 16)
_ENDINGS = ("COMPLETED|0:0",) * 12 + ("FAILED|1:0",) * 3 + ("TIMEOUT|0:0", "CANCELLED by {}|0:0")
_RARE_ENDINGS = ("OUT_OF_MEMORY|0:125", "FAILED|0:9", "NODE_FAIL|1:0")


@dataclass
class Truth:
    rows: int = 0
    jobs: int = 0
    gpu_seconds: int = 0


def write_year(path: Path, end_s: int, *, jobs: int = 0, rows: int = 0, is_bare: bool) -> Truth:
    """Until there are that many jobs or rows. In a bare file, every row is a GPU job of its own."""
    chance, truth = random.Random(1), Truth()
    with path.open("w") as file:
        print(FIELDS, file=file)
        while (done := truth.jobs / jobs if jobs else truth.rows / rows) < 1:
            submit_s = end_s - YEAR_S + round(done * (YEAR_S - 4 * 86_400))
            lines = list(_job(chance, truth, submit_s, is_bare))
            file.writelines(lines)
            truth.rows, truth.jobs = truth.rows + len(lines), truth.jobs + 1
    return truth


def _stamp(at_s: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at_s))


def _job(chance: random.Random, truth: Truth, submit_s: int, is_bare: bool) -> Iterator[str]:
    raw_id, user = 100_000 + truth.jobs, chance.randrange(500)
    is_task = not is_bare and raw_id % 100 < 20
    job = f"{raw_id - raw_id % 100}_{raw_id % 100}" if is_task else str(raw_id)
    gpus_a_node = 0 if not is_bare and chance.random() < 0.15 else 8
    requeues = 0 if is_bare or chance.random() > 0.03 else chance.choice((1, 1, 2))
    size = chance.choice(_SIZES)
    for left in range(requeues, -1, -1):
        start_s = submit_s + chance.randrange(9000)
        lasted_s = min(round(chance.expovariate(1 / 9000)) + 1, 86_400)
        nodes = ",".join(f"{node:04}" for node in sorted(chance.sample(range(NODES), size)))
        hosts = f"gpu[{nodes}]" if size > 1 else f"gpu{nodes}"
        gres = f"gres/gpu:h100={gpus_a_node * size},gres/gpu={gpus_a_node * size},"
        tres = (
            f"cpu={96 * size},{gres * bool(gpus_a_node)}mem={chance.randrange(2000)}G,node={size}"
        )
        endings = _RARE_ENDINGS if chance.random() < 0.01 else _ENDINGS
        ending = "PREEMPTED|0:0" if left else chance.choice(endings).format(1000 + user)
        times = f"{_stamp(start_s)}|{_stamp(start_s + lasted_s)}|{lasted_s}"
        yield (
            f"{job}|{raw_id}|alpha|u{user}|team{user % 20}|{ending}|{_stamp(submit_s)}|{times}|"
            f"1-00:00:00|{hosts}|{tres}|run-{raw_id}\n"
        )
        for step in () if is_bare else ("batch", "extern", "0", "1")[: chance.choice((2, 3, 3, 4))]:
            yield (
                f"{job}.{step}|{raw_id}.{step}|alpha||team{user % 20}|COMPLETED|0:0|"
                f"{_stamp(start_s)}|{times}||{hosts}|{tres}|{step}\n"
            )
        truth.gpu_seconds += lasted_s * gpus_a_node * size
        submit_s = start_s + lasted_s
