"""The ranks of one pipeline stage, working through a step. Arrays are [step, rank]."""

import numpy as np

from flopledger.simulator import noise
from flopledger.simulator.arrays import Floats
from flopledger.simulator.conditions import Conditions
from flopledger.simulator.job import Job
from flopledger.simulator.models import SEQ_LEN
from flopledger.simulator.network import Network
from flopledger.simulator.operations import Operation

BF16_BYTES = 2
_LAUNCH_S = 20e-6
# An NCCL kernel holds about 16 of an H100's 132 SMs, also while it only waits.
_CONTENTION = 0.12
# Adam reads and writes about 30 bytes a parameter, at about 2.5 TB/s.
_OPTIMIZER_S_PER_PARAM = 30 / 2.5e12


class Stage:
    def __init__(
        self,
        job: Job,
        index: int,
        conditions: Conditions,
        network: Network,
        record: list[Operation] | None,
    ) -> None:
        layout, model = job.layout, job.model
        self._job, self._layout, self._network, self._record = job, layout, network, record
        self._conditions = conditions
        self._own = slice(index * layout.stage_ranks, (index + 1) * layout.stage_ranks)
        self.ranks = np.arange(self._own.start, self._own.stop)
        self.now_s: Floats = np.zeros(conditions.pace[:, self._own].shape)
        self._side_s = self.now_s
        """When the stream that overlaps data-parallel traffic with compute comes free."""
        self._gathered_s = self.now_s
        self._replicas = (self.ranks - self._own.start) // (layout.tensor * layout.context)
        tokens = job.microbatch_size * SEQ_LEN // layout.context
        layers = model.layers / layout.pipeline / layout.blocks
        self.activation_bytes = tokens * model.hidden * BF16_BYTES // layout.tensor
        self._tensor_bytes = round(2 * layers * tokens * model.hidden * BF16_BYTES)
        self._kv_bytes = round(layers * tokens * model.kv_size * BF16_BYTES / layout.tensor)
        self._routed_bytes = layers * self.activation_bytes * model.top_k / layout.expert
        self._params = model.dense_params // (layout.tensor * layout.pipeline)
        self._expert_params = model.experts * model.mlp_params // (layout.expert * layout.pipeline)
        self._expert_share = 0.0
        if layout.expert > 1:
            self._expert_share = 6 * model.top_k * model.mlp_params / model.flops_per_token

    def begin(self) -> None:
        """A step runs from one gradient norm to the next, so the optimizer comes first."""
        layout = self._layout
        shards = 1 if layout.sharding == "ddp" else layout.roles["data"].size
        params = self._params / shards + self._expert_params / layout.roles["expert_data"].size
        self._compute(params * _OPTIMIZER_S_PER_PARAM)
        if layout.sharding == "zero1":
            self._exchange_shards("AllGather")
        self.now_s = self.now_s + self._conditions.load_s[:, self._own]

    def forward(self, microbatch: int) -> None:
        for block in range(self._layout.blocks):
            paused = self._conditions.pause_in[:, self._own] == (
                microbatch * self._layout.blocks + block
            )
            self.now_s = self.now_s + self._conditions.pause_s[:, self._own] * paused
            self._block(microbatch, block, backward=False)

    def backward(self, microbatch: int) -> None:
        layout = self._layout
        for block in range(layout.blocks):
            self._block(microbatch, block, backward=True)
            if layout.sharding == "fsdp":
                self._overlap("ReduceScatter")
            elif layout.sharding == "ddp" and microbatch == layout.microbatches - 1:
                self._overlap("AllReduce")

    def finish(self) -> None:
        if self._layout.sharding == "zero1":
            self._exchange_shards("ReduceScatter")
        self.now_s = np.maximum(self.now_s, self._side_s)

    def log(self, operation: Operation) -> None:
        if self._record is not None:
            self._record.append(operation)

    def jitter(self, transfer_s: Floats) -> Floats:
        chance = self._conditions.chance
        return transfer_s * noise.TRANSFER.factors(chance, transfer_s.shape, self._job.noise)

    def _block(self, microbatch: int, block: int, *, backward: bool) -> None:
        job, layout, conditions = self._job, self._layout, self._conditions
        if layout.sharding == "fsdp":
            # Each block's weights are gathered while the block before it computes.
            if block == 0:
                self._gathered_s = self._overlap("AllGather")
            self.now_s = np.maximum(self.now_s, self._gathered_s)
            if block < layout.blocks - 1:
                self._gathered_s = self._overlap("AllGather")
        work_s = job.microbatch_size * job.sequence_s * (2 if backward else 1) / 3 / layout.blocks
        if layout.sequence_parallel:
            self._blocking("tensor", "AllGather", self._tensor_bytes // layout.tensor)
        self._blocking("context", "AllGather", self._kv_bytes)
        batch = conditions.batch[:, self._replicas, microbatch]
        self._compute(work_s * (1 - self._expert_share) * batch)
        if backward:
            self._blocking("context", "ReduceScatter", self._kv_bytes)
        if layout.sequence_parallel:
            self._blocking("tensor", "ReduceScatter", self._tensor_bytes // layout.tensor)
        else:
            self._blocking("tensor", "AllReduce", self._tensor_bytes)
        if layout.expert > 1:
            self._all_to_all(returning=False)
            self._compute(work_s * self._expert_share * conditions.tokens[:, self._own])
            self._all_to_all(returning=True)

    def _compute(self, work_s: float | Floats) -> None:
        # The measured noise is that of a whole pass, which the blocks' noise must add up to.
        scale = self._job.noise * self._layout.blocks**0.5
        factors = noise.KERNEL.factors(self._conditions.chance, self.now_s.shape, scale)
        alone_s = work_s * self._conditions.pace[:, self._own] * factors
        shared_s = np.clip(self._side_s - self.now_s, 0, alone_s / (1 - _CONTENTION))
        self.now_s = self.now_s + alone_s + shared_s * _CONTENTION

    def _exchange_shards(self, op: str) -> None:
        for name, params in (("data", self._params), ("expert_data", self._expert_params)):
            if params:
                self._blocking(name, op, params * BF16_BYTES // self._layout.roles[name].size)

    def _blocking(self, role: str, op: str, size_bytes: int) -> None:
        self.now_s = self._collective(role, op, size_bytes, self.now_s)

    def _overlap(self, op: str) -> Floats:
        shares = 1 if op == "AllReduce" else self._layout.roles["data"].size
        size_bytes = self._params * BF16_BYTES // self._layout.blocks // shares
        self._side_s = self._collective(
            "data", op, size_bytes, np.maximum(self.now_s, self._side_s)
        )
        return self._side_s

    def _collective(self, name: str, op: str, size_bytes: int, ready_s: Floats) -> Floats:
        """A kernel starts when its own rank is ready, and moves data once all ranks are."""
        role = self._layout.roles[name]
        if role.size == 1:
            return ready_s
        start_s = ready_s + _LAUNCH_S
        members = self.ranks.reshape(-1, role.size, role.stride)
        arrivals_s = start_s.reshape(-1, *members.shape)
        transfer_s = self.jitter(self._network.collective_s(role, members, op, size_bytes))
        done_s = arrivals_s.max(axis=2, keepdims=True) + transfer_s
        end_s = np.broadcast_to(done_s, arrivals_s.shape).reshape(start_s.shape)
        self.log(Operation(role, op, self.ranks, start_s, end_s, size_bytes))
        return end_s

    def _all_to_all(self, *, returning: bool) -> None:
        """One kernel of sends and receives, each of which waits for its own peer alone."""
        role, first = self._layout.roles["expert"], self._own.start
        start_s = self.now_s = self.now_s + _LAUNCH_S
        local, turns = self.ranks - first, np.arange(1, role.size)[:, None]
        targets, sources = (
            local - local % role.size + (local + sign * turns) % role.size for sign in (1, -1)
        )
        rivals = self._network.rivals(self.ranks, targets + first)
        tokens = self._conditions.tokens[:, self._own]
        for turn, (to, of) in enumerate(zip(targets, sources, strict=True)):
            sizes = np.round(self._routed_bytes * (tokens if returning else tokens[:, to]))
            transfer_s = self._network.message_s(self.ranks, to + first, sizes * rivals[turn])
            end_s = np.maximum(start_s, start_s[:, to]) + self.jitter(transfer_s)
            ours = (self.ranks, start_s)
            self.log(Operation(role, "Send", *ours, end_s, sizes, to + first, batched=turn > 0))
            self.log(
                Operation(role, "Recv", *ours, end_s[:, of], sizes[:, of], of + first, batched=True)
            )
            self.now_s = np.maximum(self.now_s, np.maximum(end_s, end_s[:, of]))
