"""What the SDK would send from a data-parallel job with planted faults. The system tests check that
the real one sends the same."""

import json
import random
import zlib
from collections import defaultdict

T0_US = 1_777_629_600 * 10**6
S = 10**6
CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 64}


def entry(seq, time_us, *, retired=True):
    return {
        "record_id": seq,
        "process_group": ["0", "default_pg"],
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "is_p2p": False,
        "profiling_name": "gloo:all_reduce",
        "state": "scheduled",
        "retired": retired,
        "time_created_ns": time_us * 1000,
        "input_sizes": [[2**20]],
        "input_dtypes": ["Float"],
        "output_sizes": [[2**20]],
        "output_dtypes": ["Float"],
    }


def by_column(rows):
    return {name: [row[name] for row in rows] for name in rows[0]} if rows else {}


class Launch:
    """Each step: wait for data, compute for a second, all-reduce, and 10 ms more."""

    def __init__(self, world_size=4, start_s=0, run="gpt", block_steps=1, skew_us=None, **status):
        self.world_size, self.block_steps, self.run = world_size, block_steps, run
        self.started_us = T0_US + round(start_s * S)
        self.now_us = self.started_us + 10 * S
        self.skew_us = skew_us or {}
        self.common, self.own = status, defaultdict(dict)
        self.settings = {"model_config": CONFIG}
        self.rows, self.calls = defaultdict(list), defaultdict(list)
        self.index = 0
        self.has_calls = True
        self.is_timed = False
        self.chance = random.Random(start_s)

    def _row(self, rank, kind, step, start_us, end_us, **more):
        row = {"kind": kind, "index": self.index, "step": step, "count": 1}
        row |= {"end_us": end_us + self.skew_us.get(rank, 0), "length_us": end_us - start_us}
        row |= {"own_us": end_us - start_us, "gpu_us": None, "wait_us": 0, "gc_us": 0}
        self.rows[rank].append(row | {"value": None} | more)

    def steps(self, numbers, *, slow=None, wait=None, gc=None, tokens=None, noise_s=0, sync=True):
        """Each fault is a function of the rank and the step that gives seconds."""
        for step in numbers:
            plan = {}
            for rank in range(self.world_size):
                wait_us, gc_us, slow_us = (
                    round(f(rank, step) * S) if f else 0 for f in (wait, gc, slow)
                )
                work_us = S + gc_us + slow_us + round(self.chance.random() * noise_s * S)
                plan[rank] = wait_us, gc_us, self.now_us + wait_us + work_us
            end_us = max(ready_us for *_, ready_us in plan.values()) + S // 100
            for rank, (wait_us, gc_us, ready_us) in plan.items():
                counted = {
                    "wait_us": wait_us,
                    "gc_us": gc_us,
                    "value": tokens(rank, step) if tokens else 100,
                }
                self._row(
                    rank,
                    "step",
                    step,
                    self.now_us + wait_us,
                    end_us if sync else ready_us,
                    **counted,
                )
                called_us = ready_us + self.skew_us.get(rank, 0)
                self.calls[rank].append(entry(self.index + 1, called_us))
                if self.is_timed:
                    self._time_on_gpu(self.calls[rank][-1], end_us - S // 200 - ready_us)
            self.now_us, self.index = end_us, self.index + 1
        return self

    def _time_on_gpu(self, call, duration_us):
        """As NCCL's entries are with TORCH_NCCL_ENABLE_TIMING=1."""
        call |= {"profiling_name": "nccl:all_reduce", "state": "completed"}
        call["duration_ms"] = duration_us / 1e3
        call["time_discovered_completed_ns"] = call["time_created_ns"] + duration_us * 1000

    def phase(self, kind, step, seconds, only=None):
        for rank in range(self.world_size):
            length_us = round(seconds * S) if only in (None, rank) else 1
            self._row(rank, kind, step, self.now_us, self.now_us + length_us)
        self.now_us += round(seconds * S)
        return self

    def end(self, state="COMPLETED", reason="", after_s=0, but=()):
        """The ranks in `but` were last heard before."""
        for rank in range(self.world_size):
            ended = {"state": state, "reason": reason, "time_us": self.now_us + round(after_s * S)}
            self.own[rank] |= {"time_us": self.now_us - 1} if rank in but else ended
        return self

    def stall(self, seconds, culprit, *, doing="step", timeout_s=600):
        """The others have called the next all-reduce."""
        for rank in range(self.world_size):
            entries = self.calls[rank][-1:]
            if rank != culprit:
                entries.append(entry(self.index + 1, self.now_us + S, retired=False))
            where = "train.py:7 in read_shard: f.read()" if rank == culprit else "ddp.py:9 in wait"
            report = {"since_us": self.now_us, "stack": ["train.py:1 in main", where]}
            report |= {"timeout_s": timeout_s, "collectives": self._part(rank, entries)}
            self.own[rank] |= {"stall": report, "time_us": self.now_us + round(seconds * S)}
            self.own[rank]["doing"] = doing if rank == culprit else "step"
        return self

    def _part(self, rank, entries):
        if not self.has_calls:
            return None
        group = {"size": self.world_size, "rank": rank}
        members = (
            {"members": list(range(self.world_size))} if self.world_size <= 64 or rank < 2 else {}
        )
        return {"groups": {"0": group | members}, "entries": by_column(entries)}

    def _summed(self, rows):
        done = []
        for row in rows:
            last = next((r for r in reversed(done) if r["kind"] == "step"), None)
            if row["kind"] == "step" and last and row["index"] % self.block_steps:
                done.remove(last)
                sums = ("count", "own_us", "wait_us", "gc_us", "value", "length_us")
                row = row | {name: row[name] + last[name] for name in sums}
            done.append(row)
        return done

    def record(self, rank):
        is_timeline = rank in (0, 1, self.world_size // 2, self.world_size - 1)
        rows = self.rows[rank] if is_timeline else self._summed(self.rows[rank])
        pauses_us = [row["gc_us"] for row in self.rows[rank]]
        process = f"{zlib.crc32(f'{self.run} {self.started_us}'.encode()):08x}{rank:08x}"
        record = {"flopledger_sdk": 1, "run": self.run, "process": process, "serial": 1}
        record |= {"time_us": self.now_us, "started_us": self.started_us}
        record |= {"opened_us": self.started_us + S + rank, "rank": rank, "pid": 1000 + rank}
        record |= {"world_size": self.world_size, "host": f"n{rank // 2}"}
        record |= {"is_timeline": is_timeline, "period_s": 2, "block_steps": self.block_steps}
        record |= {"doing": "", "steps": self.index, "seq_len": 25, "dropped": 0}
        record |= {"gc_us": sum(pauses_us), "longest_gc_us": max(pauses_us, default=0)}
        record |= {"settings": self.settings} if is_timeline else {}
        record["rows"] = by_column(rows)
        if self.has_calls and self.calls[rank]:
            record["collectives"] = [self._part(rank, self.calls[rank])]
        return record | self.common | self.own[rank]

    def lines(self):
        return [json.dumps(self.record(rank)) for rank in range(self.world_size)]

    def text(self):
        return "".join(f"{line}\n" for line in self.lines())
