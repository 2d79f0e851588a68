"""Slow ranks under schedules that the simulator lacks: buckets, overlap and microbatches."""

import random
from collections import Counter, defaultdict

import pytest

from support import T0, blamed, has_note
from toy_ranks import Operation, judge_operations, kinds

BUCKET_BYTES = 25 * 2**20


class Trainer:
    """A healthy rank computes for one second a step."""

    def __init__(self, ranks, slow=(), by=1.3, seed=1):
        self.everyone = list(range(ranks))
        self.pace = [by if rank in slow else 1 for rank in self.everyone]
        self.compute_s, self.stream_s = [T0] * ranks, [T0] * ranks
        self.chance, self.numbers, self.operations = random.Random(seed), Counter(), []

    def work(self, seconds, ranks=None):
        for rank in ranks or self.everyone:
            self.compute_s[rank] += seconds * self.pace[rank] * self.chance.gauss(1, 0.01)

    def record(self, rank, comm, members, op, start_s, end_s):
        self.operations.append(
            Operation(
                rank, comm, members, op, self.numbers[comm, rank], BUCKET_BYTES, start_s, end_s
            )
        )
        self.numbers[comm, rank] += 1

    def reduce(self, members, transfer_s=0.005):
        starts_s = [max(self.compute_s[rank], self.stream_s[rank]) for rank in members]
        for rank, start_s in zip(members, starts_s, strict=True):
            self.stream_s[rank] = max(starts_s) + transfer_s
            self.record(rank, str(members), members, "AllReduce", start_s, self.stream_s[rank])

    def finish_step(self):
        self.compute_s = list(map(max, self.compute_s, self.stream_s))

    def blocking(self, steps, buckets=4):
        for _ in range(steps):
            self.work(1)
            for _ in range(buckets):
                self.reduce(self.everyone)
            self.finish_step()
        return self

    def overlapped(self, steps, buckets=6):
        for _ in range(steps):
            self.work(1 / 3)
            for _ in range(buckets):
                self.work(2 / 3 / buckets)
                self.reduce(self.everyone)
            self.finish_step()
        return self

    def pipelined(self, steps, buckets=4, replicas=4, microbatches=4):
        self.reduce(self.everyone)
        self.finish_step()
        for _ in range(steps):
            for line in (self.everyone[replica::replicas] for replica in range(replicas)):
                for order in [line] * microbatches + [line[::-1]] * microbatches:
                    for at, rank in enumerate(order):
                        if at:
                            start_s = self.compute_s[rank]
                            self.compute_s[rank] = max(start_s, self.compute_s[order[at - 1]])
                            self.record(
                                rank, str(line), line, "Recv", start_s, self.compute_s[rank]
                            )
                        self.work(0.5 / microbatches, [rank])
            for first in list(range(0, len(self.everyone), replicas)) * buckets:
                self.reduce(self.everyone[first : first + replicas])
            self.finish_step()
        return self

    def written_at_exit(self, ring):
        rings, end_s = defaultdict(list), max(self.compute_s)
        for op in self.operations:
            shifted = op._replace(start_s=end_s - (op.end_s - op.start_s), end_s=end_s)
            rings[op.rank, op.comm].append(shifted)
        self.operations = [op for held in rings.values() for op in held[-ring:]]
        return self


def judge(trainer, **noise):
    return judge_operations(trainer.operations, **noise)


@pytest.mark.parametrize("steps", [7, 12])
def test_a_short_pipelined_run_blames_no_victim(steps):
    assert blamed(judge(Trainer(16, [12]).pipelined(steps)), "slow_rank") == [12]


def test_a_ring_that_kept_few_of_the_sends_blames_no_victim():
    trainer = Trainer(16, [6]).pipelined(150, buckets=1).written_at_exit(ring=128)
    assert blamed(judge(trainer), "slow_rank") == [6]


def test_only_the_first_of_many_buckets_waits():
    assert blamed(judge(Trainer(4, [3]).blocking(20, buckets=32)), "slow_rank") == [3]


@pytest.mark.parametrize("schedule", [Trainer.blocking, Trainer.overlapped])
def test_waits_that_overlap_compute_are_not_in_the_price(schedule):
    trainer, twin = schedule(Trainer(8, [3]), 30), schedule(Trainer(8), 30)
    lost_gpu_s = 8 * (max(trainer.compute_s) - max(twin.compute_s))
    assert judge(trainer)["ledger"]["straggler"] == pytest.approx(lost_gpu_s, rel=0.15)


def test_a_long_halt_hides_no_slow_rank():
    trainer = Trainer(8, [3]).blocking(20)
    trainer.compute_s = [now_s + 600 for now_s in trainer.compute_s]
    assert blamed(judge(trainer.blocking(20)), "slow_rank") == [3]


def test_one_slow_host_of_two():
    job = judge(Trainer(16, range(8, 16)).blocking(20))
    assert blamed(job, "slow_rank") == list(range(8, 16))


def test_clocks_that_are_minutes_apart():
    job = judge(Trainer(16, [9]).pipelined(20), clock_skew_s=300)
    assert blamed(job, "slow_rank") == [9]


@pytest.mark.parametrize("seed", range(3))
def test_pauses_on_ranks_at_random_make_none_of_them_slow(seed):
    trainer = Trainer(8, seed=seed)
    for _ in range(50):
        trainer.compute_s[trainer.chance.randrange(8)] += 0.5
        trainer.blocking(1)
    assert kinds(judge(trainer)) == [("pauses", [])]


def test_lost_records_hide_no_slow_rank():
    job = judge(Trainer(16, [9], by=1.1).pipelined(10), lost_share=0.2)
    assert kinds(job) == [("slow_rank", [9])]


def test_noisy_records_do_not_clear_the_ranks():
    trainer = Trainer(8)
    for _ in range(10):
        trainer.pace = [trainer.chance.uniform(1, 1.5) for _ in range(8)]
        trainer.pace[3] *= 1.05
        trainer.blocking(1)
    job = judge(trainer)
    assert blamed(job, "slow_rank") == []
    assert has_note(job, "too few or too noisy")


def test_small_spikes_on_the_others_hide_no_large_pause():
    trainer = Trainer(4)
    for step in range(40):
        if step in (5, 11, 20, 24, 33):
            for rank, pause_s in enumerate((0.3, 3, 0.3, 0.3)):
                trainer.compute_s[rank] += pause_s
        trainer.blocking(1)
    assert blamed(judge(trainer), "pauses") == [1]
