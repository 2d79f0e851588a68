"""How a job divides its work among ranks, and the communicators that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from flopledger.simulator.arrays import Ints

SHARDINGS = ("zero1", "ddp", "fsdp")


class Role(NamedTuple):
    """A family of communicators, each of `size` ranks that lie `stride` apart."""

    name: str
    size: int
    stride: int

    def group_of(self, ranks: Ints) -> Ints:
        return ranks // (self.size * self.stride) * self.stride + ranks % self.stride

    def place_of(self, ranks: Ints) -> Ints:
        return ranks // self.stride % self.size

    def members(self, rank: int) -> range:
        first = rank - rank // self.stride % self.size * self.stride
        return range(first, first + self.size * self.stride, self.stride)


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered as in Megatron: tensor fastest, then context, data and pipeline."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 8
    context: int = 1
    expert: int = 1
    """Expert groups are neighbouring ranks of a stage; they add no ranks."""
    sharding: str = "zero1"
    """`zero1` gathers and reduces once a step. `ddp` and `fsdp` overlap that with compute."""
    microbatches: int = 4
    blocks: int = 2
    """A stage's layers run as this many blocks, each of which communicates for all its layers."""
    sequence_parallel: bool = False
    tied_embeddings: bool = False

    def __post_init__(self) -> None:
        for name in ("tensor", "pipeline", "data", "context", "expert", "microbatches", "blocks"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} is {getattr(self, name)}, and must be 1 or more")
        if self.sharding not in SHARDINGS:
            raise ValueError(f"sharding is {self.sharding!r}, not one of {', '.join(SHARDINGS)}")
        if self.stage_ranks % self.expert:
            raise ValueError(
                f"expert groups of {self.expert} do not divide a stage of {self.stage_ranks} ranks"
            )
        if self.expert > 1 and self.sharding != "zero1":
            raise ValueError("expert parallelism is simulated with zero1 sharding only")

    @property
    def stage_ranks(self) -> int:
        return self.tensor * self.context * self.data

    @property
    def replica_ranks(self) -> int:
        return self.tensor * self.context * self.pipeline

    @property
    def ranks(self) -> int:
        return self.stage_ranks * self.pipeline

    @cached_property
    def roles(self) -> dict[str, Role]:
        stage = self.stage_ranks
        world = Role("world", self.ranks, 1)
        data = Role("data", self.context * self.data, self.tensor)
        # Plain DDP and FSDP use the default process group.
        plain = data.size == self.ranks and self.sharding != "zero1"
        return {
            "world": world,
            "tensor": Role("tensor", self.tensor, 1),
            "context": Role("context", self.context, self.tensor),
            "data": world if plain else data,
            "expert": Role("expert", self.expert, 1),
            "expert_data": Role("expert_data", stage // self.expert, self.expert),
            "pipeline": Role("pipeline", self.pipeline, stage),
            "embedding": Role("embedding", 2, max(self.pipeline - 1, 1) * stage),
        }

    def __str__(self) -> str:
        sizes = {"tp": self.tensor, "cp": self.context, "pp": self.pipeline, "ep": self.expert}
        parts = [f"{name}{size}" for name, size in sizes.items() if size > 1]
        return " ".join([*parts, f"dp{self.data}", self.sharding])
