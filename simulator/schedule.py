"""A training step: Megatron's one-forward-one-backward schedule, then the gradient norm.

The norm's all-reduce holds every rank, so steps are independent and many are run at once.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flopledger.simulator.arrays import Floats
from flopledger.simulator.conditions import Conditions
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Role
from flopledger.simulator.network import Network
from flopledger.simulator.operations import Operation
from flopledger.simulator.stage import BF16_BYTES, Stage


class _Message(NamedTuple):
    source: int
    target: int
    number: int


_Batch = list[tuple[int, int]]
"""The source and target stages of messages that one kernel carries."""


def run_steps(job: Job, conditions: Conditions, record: list[Operation] | None = None) -> Floats:
    """Returns the length of each step. Recorded times count from the step's start."""
    layout, network = job.layout, Network(conditions.seats, conditions.link)
    stages = [Stage(job, index, conditions, network, record) for index in range(layout.pipeline)]
    wires = _Wires(job, stages, network)
    running = [wires.drive(index, _one_f_one_b(job, index, s)) for index, s in enumerate(stages)]
    while running:
        running = [stage for stage in running if next(stage, False)]
    if layout.tied_embeddings and layout.pipeline > 1:
        size_bytes = job.model.embedding_params * BF16_BYTES // layout.tensor
        _all_reduce(layout.roles["embedding"], [stages[0], stages[-1]], size_bytes, network)
    if layout.ranks > 1:
        _all_reduce(layout.roles["world"], stages, 4, network)
    return stages[0].now_s[:, 0]


def _one_f_one_b(job: Job, index: int, stage: Stage) -> Iterator[_Batch]:
    count, last = job.layout.microbatches, job.layout.pipeline - 1
    recv_forward = [(index - 1, index)] * (index > 0)
    send_backward = [(index, index - 1)] * (index > 0)
    send_forward = [(index, index + 1)] * (index < last)
    recv_backward = [(index + 1, index)] * (index < last)
    ahead = min(last - index, count)
    stage.begin()
    for microbatch in range(ahead):
        yield recv_forward
        stage.forward(microbatch)
        yield send_forward
    if ahead < count:
        yield recv_forward
    for microbatch in range(ahead, count):
        stage.forward(microbatch)
        yield send_forward + recv_backward
        stage.backward(microbatch - ahead)
        yield send_backward + recv_forward * (microbatch < count - 1)
    for microbatch in range(count - ahead, count):
        yield recv_backward
        stage.backward(microbatch)
        yield send_backward
    stage.finish()


class _Wires:
    """Pairs sends with receives. Activations outsize NCCL's buffers, so a send waits too."""

    def __init__(self, job: Job, stages: list[Stage], network: Network) -> None:
        self._role, self._stages, self._network = job.layout.roles["pipeline"], stages, network
        self._posted_s: dict[_Message, Floats] = {}
        self._done_s: dict[_Message, Floats] = {}

    def drive(self, index: int, batches: Iterator[_Batch]) -> Iterator[bool]:
        """Yields whenever the stage waits for a neighbour."""
        stage, counts = self._stages[index], Counter[tuple[int, int]]()
        for batch in batches:
            counts.update(batch)
            messages, start_s = [_Message(*ends, counts[ends]) for ends in batch], stage.now_s
            for message in messages:
                self._post(message, start_s)
            for place, message in enumerate(messages):
                while message not in self._done_s:
                    yield True
                op, peer = ("Send", message.target)
                if peer == index:
                    op, peer = ("Recv", message.source)
                end_s, peers = self._done_s[message], self._stages[peer].ranks
                what = (start_s, end_s, stage.activation_bytes, peers, place > 0)
                stage.log(Operation(self._role, op, stage.ranks, *what))
                stage.now_s = np.maximum(stage.now_s, end_s)

    def _post(self, message: _Message, time_s: Floats) -> None:
        if message not in self._posted_s:
            self._posted_s[message] = time_s
            return
        source, target = self._stages[message.source], self._stages[message.target]
        transfer_s = self._network.message_s(source.ranks, target.ranks, source.activation_bytes)
        both_s = np.maximum(self._posted_s.pop(message), time_s)
        self._done_s[message] = both_s + source.jitter(transfer_s)


def _all_reduce(role: Role, stages: list[Stage], size_bytes: int, network: Network) -> None:
    members = np.concatenate([stage.ranks for stage in stages]).reshape(1, role.size, -1)
    start_s = np.concatenate([stage.now_s for stage in stages], axis=1).reshape(-1, *members.shape)
    transfer_s = stages[0].jitter(network.collective_s(role, members, "AllReduce", size_bytes))
    end_s = start_s.max(axis=2) + transfer_s[:, :, 0]
    for stage in stages:
        own_s = np.broadcast_to(end_s[:, 0], stage.now_s.shape)
        stage.log(Operation(role, "AllReduce", stage.ranks, stage.now_s, own_s, size_bytes))
        stage.now_s = own_s
