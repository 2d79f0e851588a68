"""A toy trainer, written apart from the simulator, as a second opinion on straggler verdicts."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.job_telemetry import Summaries
from flopledger.analytics.pipeline import result_frames, result_of
from flopledger.core.facts import COLLECTIVES
from flopledger.core.options import Options
from flopledger.core.results import GPUS, RANK_WORK
from flopledger.dashboards.document import report_document

GPUS_PER_HOST = 8
_MIB = 2**20


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered with the tensor index fastest, then the replica, then the stage."""

    tensor: int = 1
    replicas: int = 8
    stages: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.replicas * self.stages

    def replica_of(self, rank: int) -> int:
        return rank // self.tensor % self.replicas

    def stage_of(self, rank: int) -> int:
        return rank // (self.tensor * self.replicas)

    def groups(self, key: Callable[[int], object]) -> list[list[int]]:
        found = defaultdict(list)
        for rank in range(self.ranks):
            found[key(rank)].append(rank)
        return [members for members in found.values() if len(members) > 1]


class Operation(NamedTuple):
    rank: int
    comm: str
    members: list[int]
    op: str
    seq: int
    size_bytes: int
    start_s: float
    end_s: float


class Ranks:
    """One launch of a trainer. `work` scales a rank's compute, and `link` a group's transfers."""

    BLOCKS = 4

    def __init__(self, layout: Layout, start_s: float, compute_s: float, seed: int) -> None:
        self.layout = layout
        self.operations: list[Operation] = []
        self.work: Callable[[int], float] = lambda rank: 1.0
        self.link: Callable[[list[int]], float] = lambda members: 1.0
        self.clocks_s = [start_s] * layout.ranks
        self._compute_s = compute_s
        self._seed = seed
        self._random = random.Random(seed)
        self._counters: Counter[tuple[str, str]] = Counter()
        self._groups = {
            "tensor": layout.groups(lambda r: r // layout.tensor),
            "pipeline": layout.groups(lambda r: r % (layout.tensor * layout.replicas)),
            "data": layout.groups(lambda r: (layout.stage_of(r), r % layout.tensor)),
            "world": layout.groups(lambda r: 0),
        }

    @property
    def now_s(self) -> float:
        return max(self.clocks_s)

    def step(self) -> None:
        for _ in range(self.BLOCKS):
            for rank in range(self.layout.ranks):
                noise = self._random.lognormvariate(0, 0.01)
                self.clocks_s[rank] += self._compute_s / self.BLOCKS * self.work(rank) * noise
            self._communicate("tensor", "AllReduce", 64 * _MIB, 0.01)
            self._communicate("pipeline", "Recv", 16 * _MIB, 0.002)
        self._communicate("data", "AllReduce", 2048 * _MIB, 0.06)
        self._communicate("world", "AllReduce", 4, 0.0001)

    def pause(self, seconds: float, ranks: Iterable[int] | None = None) -> None:
        for rank in range(self.layout.ranks) if ranks is None else ranks:
            self.clocks_s[rank] += seconds

    def _communicate(self, role: str, op: str, size_bytes: int, share_of_compute: float) -> None:
        for index, members in enumerate(self._groups[role]):
            comm = f"0x{self._seed:04x}{list(self._groups).index(role):02x}{index:08x}"
            transfer_s = self._compute_s * share_of_compute * self.link(members)
            transfer_s *= self._random.lognormvariate(0, 0.03)
            end_s = max(self.clocks_s[rank] for rank in members) + transfer_s
            seq = self._counters[comm, op]
            self._counters[comm, op] += 1
            for rank in members:
                start_s, self.clocks_s[rank] = self.clocks_s[rank], end_s
                self.operations.append(
                    Operation(rank, comm, members, op, seq, size_bytes, start_s, end_s)
                )


def host_of(rank: int) -> str:
    return f"gpu-{rank // GPUS_PER_HOST + 1:02}"


def records(operations, *, lost_share=0.0, clock_skew_s=0.0, hosts=host_of, seed=0):
    """The collectives table that the Inspector's files of those operations would give."""
    chance = random.Random(seed)
    offsets_s = defaultdict(lambda: chance.gauss(0, clock_skew_s))
    return COLLECTIVES.from_rows(
        [
            {
                "stream": 1,
                "comm": op.comm,
                "op": op.op,
                "seq": op.seq,
                "comm_rank": op.members.index(op.rank),
                "comm_size": len(op.members),
                "host": hosts(op.rank),
                "pid": 4000 + op.rank,
                "time": round((op.end_s + offsets_s[hosts(op.rank)]) * 1e6),
                "duration_us": round((op.end_s - op.start_s) * 1e6),
                "size_bytes": op.size_bytes,
                "is_p2p": op.op in ("Send", "Recv"),
                "gpu_timed": True,
            }
            for op in operations
            if chance.random() >= lost_share
        ]
    )


def analysed(facts, job=None, series=None):
    """The job as `report --json` gives it, with no store, and with its `rank_work` as a frame."""
    job = job or Job("j")
    job.streams = {1}
    streams = {1: Stream(1, "trace", "", "nccl_inspector", False, Options(), 0)}
    frames = result_frames([result_of(job, facts, streams, Options(), None, Summaries(series))])
    (row,) = report_document([], GPUS.empty(), frames)["jobs"]
    return row | {"rank_work": frames[RANK_WORK]}


def judge_operations(operations, job=None, **noise):
    return analysed({COLLECTIVES: records(operations, **noise)}, job)


def kinds(job):
    return [(finding["kind"], finding["ranks"]) for finding in job["findings"]]
