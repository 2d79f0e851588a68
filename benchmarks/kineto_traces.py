"""Seeded PyTorch profiler traces of a data-parallel job with one slow GPU.

The layout and the mix of events follow public traces of DDP jobs: for each
kernel, about five operators, three calls of the CUDA runtime and five flow events.
"""

import json
import random
from pathlib import Path

# Before each bucket of gradients. The forward pass comes before the first.
KERNELS = (215, *[45] * 7)
SLOW_SHARE = 0.2
_KERNEL_US, _TRANSFER_US = 400, 4000
_OPERATORS = ("aten::linear", "aten::t", "aten::transpose", "aten::as_strided", "aten::addmm")
_CALLS = ("cudaStreamIsCapturing", "cudaStreamGetPriority", "cudaLaunchKernel")
_GEMM = (
    "void cutlass::Kernel<cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_256x128_64x3_tn_align8>"
    "(cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_256x128_64x3_tn_align8::Params)"
)
_ALL_REDUCE = "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long, ncclWork*)"
_LAUNCH = (
    '"queued": 0, "device": 0, "context": 1, "registers per thread": 96, "shared memory": 87568, '
    '"blocks per SM": 4.740741, "warps per SM": 75.851852, "grid": [512, 1, 1], '
    '"block": [512, 1, 1], "est. achieved occupancy %": 75'
)


class _Trace:
    def __init__(self, rank: int, ranks: int) -> None:
        self._events: list[str] = []
        self._rank, self._ranks, self._ids = rank, ranks, 0
        self._cpu = f'"pid": {7000 + rank}, "tid": {7000 + rank}'

    def _timed(self, cat: str, name: str, where: str, at_us: float, us: float, args: str) -> None:
        self._events.append(
            f'  {{\n    "ph": "X", "cat": "{cat}", "name": "{name}", {where},\n'
            f'    "ts": {at_us:.3f}, "dur": {us:.3f},\n    "args": {{\n      {args}\n    }}\n  }}'
        )

    def _flow(self, phase: str, where: str, at_us: float) -> None:
        self._events.append(
            f'  {{\n    "ph": "{phase}", "id": {self._ids}, {where}, "ts": {at_us:.3f},\n'
            '    "cat": "ac2g", "name": "ac2g", "bp": "e"\n  }'
        )

    def operator(self, cat: str, name: str, at_us: float, us: float) -> None:
        self._ids += 1
        args = f'"External id": {self._ids},"Record function id": 0, "Ev Idx": {self._ids}'
        self._timed(cat, name, self._cpu, at_us, us, args)

    def kernel(self, at_us: float, us: float, *, is_collective: bool = False) -> None:
        """It is launched just before it runs."""
        for depth, name in enumerate(_OPERATORS):
            self.operator("cpu_op", name, at_us - 40 + depth, 35 - 2 * depth)
        external = f'"External id": {self._ids}'
        for turn, name in enumerate(_CALLS):
            self._ids += 1
            args = f'{external}, "cbid": 211, "correlation": {self._ids}'
            self._timed("cuda_runtime", name, self._cpu, at_us - 30 + 5 * turn, 4, args)
            self._flow("f", self._cpu, at_us - 30 + 5 * turn)
        self._flow("s", self._cpu, at_us - 20)
        stream = 40 if is_collective else 7
        args = f'{external}, "stream": {stream}, "correlation": {self._ids}, {_LAUNCH}'
        if is_collective:
            args += (
                ', "Collective name": "allreduce", "In msg nelems": 6553600, '
                f'"Out msg nelems": 6553600, "Group size": {self._ranks}, "dtype": "Float", '
                '"Process Group Name": "0", "Process Group Description": "default_pg"'
            )
        gpu = f'"pid": 0, "tid": {stream}'
        self._timed("kernel", _ALL_REDUCE if is_collective else _GEMM, gpu, at_us, us, args)
        self._flow("f", gpu, at_us)

    def write(self, folder: Path) -> None:
        group = {"pg_name": "0", "pg_size": self._ranks, "ranks": list(range(self._ranks))}
        info = {"backend": "nccl", "rank": self._rank, "world_size": self._ranks}
        fields = {
            "schemaVersion": 1,
            "deviceProperties": [{"id": 0, "name": "NVIDIA A100-SXM4-80GB"}],
            "distributedInfo": {**info, "pg_count": 1, "pg_config": [group]},
            "baseTimeNanoseconds": 1_790_000_000 * 10**9,
        }
        opening, events = json.dumps(fields, indent=2)[:-2], ",\n".join(self._events)
        text = f'{opening},\n  "traceEvents": [\n{events}\n  ]\n}}\n'
        (folder / f"rank-{self._rank}.pt.trace.json").write_text(text)


def write_traces(folder: Path, ranks: int, steps: int, slow_rank: int) -> None:
    chance = random.Random(0)
    bouts_us = [
        [
            kernels * _KERNEL_US * chance.gauss(1 + SLOW_SHARE * (rank == slow_rank), 0.01)
            for rank in range(ranks)
        ]
        for kernels in KERNELS * steps
    ]
    for rank in range(ranks):
        trace, now_us = _Trace(rank, ranks), 1e6
        for step in range(steps):
            began_us = now_us
            now_us += 5000
            for bucket, kernels in enumerate(KERNELS):
                bout_us = bouts_us[step * len(KERNELS) + bucket]
                each_us = bout_us[rank] / kernels
                for kernel in range(kernels):
                    trace.kernel(now_us + kernel * each_us, each_us - 1)
                waited_us = max(bout_us) - bout_us[rank]
                trace.kernel(now_us + bout_us[rank], waited_us + _TRANSFER_US, is_collective=True)
                now_us += max(bout_us) + _TRANSFER_US
            trace.operator("user_annotation", f"ProfilerStep#{step}", began_us, now_us - began_us)
        trace.write(folder)
