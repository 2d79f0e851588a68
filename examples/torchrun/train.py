"""A small transformer on the CPU, reporting through flopledger-sdk, with faults to order.

    torchrun --standalone --nproc-per-node 4 --max-restarts 1 examples/torchrun/train.py \
        --slow-rank 2 --kill-at 27

It also keeps its own clock, apart from the SDK's. `own_clock.py` draws a ledger from that.
"""

# ruff: noqa: E402
import time

BEGAN_S = time.time()  # before the slow imports

import argparse
import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import flopledger_sdk

CONFIG = {
    "model_type": "gpt2",
    "n_layer": 2,
    "n_embd": 32,
    "n_head": 2,
    "n_inner": 128,
    "vocab_size": 64,
}
SEQ_LEN, BATCH = 16, 4
# A model this small takes no time, so sleeps stand in for the GPU and the storage of a real one.
GPU_S, SLOW_S, DATA_S, SAVE_S, LOAD_S, EVAL_S = 0.2, 0.3, 0.04, 1.5, 2.0, 2.0


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = CONFIG["n_embd"]
        self.embedding = nn.Embedding(CONFIG["vocab_size"], width)
        layer = nn.TransformerEncoderLayer(
            width, CONFIG["n_head"], CONFIG["n_inner"], dropout=0, batch_first=True
        )
        self.layers = nn.TransformerEncoder(layer, CONFIG["n_layer"])
        self.head = nn.Linear(width, CONFIG["vocab_size"])

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token's successor."""
        mask = nn.Transformer.generate_square_subsequent_mask(SEQ_LEN)
        logits = self.head(self.layers(self.embedding(tokens), mask, is_causal=True))
        return nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:])


class Clock:
    """Appends what this rank did, and when, to a file of its own."""

    def __init__(self, folder: Path, attempt: int, rank: int) -> None:
        self._file = (folder / f"{attempt}-{rank}.clock").open("w", buffering=1)
        self._who = {"attempt": attempt, "rank": rank}
        self.note("began", BEGAN_S, BEGAN_S)

    def note(self, what: str, start_s: float, end_s: float, step: int | None = None) -> None:
        row = {**self._who, "what": what, "step": step, "start_s": start_s, "end_s": end_s}
        print(json.dumps(row), file=self._file)

    def now(self, what: str, step: int | None = None) -> None:
        self.note(what, time.time(), time.time(), step)

    @contextmanager
    def timing(self, what: str, step: int | None = None) -> Iterator[None]:
        start_s = time.time()
        yield
        self.note(what, start_s, time.time(), step)


def batches(steps: range, clock: Clock) -> Iterator[torch.Tensor]:
    for step in steps:
        with clock.timing("data_wait", step):
            time.sleep(DATA_S)
            starts = torch.randint(CONFIG["vocab_size"], (BATCH, 1))
        yield (starts + torch.arange(SEQ_LEN)) % CONFIG["vocab_size"]


def wait_for_a_lost_file() -> None:
    time.sleep(3600)


def train(flags: argparse.Namespace, run: flopledger_sdk.Run, clock: Clock) -> None:
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(Transformer())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    saved, done = flags.folder / "checkpoint.pt", 0
    if saved.exists():
        with run.restore(), clock.timing("restore"):
            done, weights = torch.load(saved)
            model.load_state_dict(weights)
            time.sleep(LOAD_S)
    # The embedding's gradient is the last, so here a rank is ready for the all-reduce.
    model.module.embedding.weight.register_hook(lambda _: clock.now("ready", step))

    steps = range(done + 1, flags.steps + 1)
    for step, batch in enumerate(run.watch(batches(steps, clock)), done + 1):
        with run.step(step, tokens=batch.numel()), clock.timing("step", step):
            if rank == 1 and step == flags.kill_at and not done:
                os.kill(os.getpid(), signal.SIGKILL)
            if rank == 1 and step == flags.hang_at:
                wait_for_a_lost_file()
            loss = model(batch)
            time.sleep(GPU_S + SLOW_S * (rank == flags.slow_rank))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.loss(loss)
        if step % flags.save_every == 0:
            with run.checkpoint(step), clock.timing("checkpoint", step):
                if rank == 0:
                    torch.save((step, model.state_dict()), saved)
                    time.sleep(SAVE_S)
                dist.barrier()
        if step == flags.steps - 5:
            with run.eval(), clock.timing("eval", step), torch.no_grad():
                model.module(batch)
                time.sleep(EVAL_S)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--name", default="small-gpt")
    parser.add_argument("--folder", type=Path, default=Path("build/small-gpt"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--slow-rank", type=int)
    parser.add_argument("--kill-at", type=int, help="rank 1 is killed in this step, once")
    parser.add_argument("--hang-at", type=int, help="rank 1 hangs in this step")
    parser.add_argument("--timeout-s", type=int, default=600, help="PyTorch's own")
    flags = parser.parse_args()

    flags.folder.mkdir(parents=True, exist_ok=True)
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    clock = Clock(flags.folder, attempt, int(os.environ["RANK"]))
    with flopledger_sdk.Run(flags.name, model=CONFIG) as run:
        try:
            # A restart finds the last attempt's addresses in torchrun's store, but for the prefix.
            store, rank, world_size = next(dist.rendezvous("env://"))
            store = dist.PrefixStore(f"attempt {attempt}", store)
            timeout = timedelta(seconds=flags.timeout_s)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=world_size, timeout=timeout
            )
            train(flags, run, clock)
            dist.barrier()
        finally:
            clock.now("ended")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
