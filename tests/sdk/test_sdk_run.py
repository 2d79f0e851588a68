"""The SDK in this process, with its files read by the product's parser."""

import copy
import gc
import json
import math
import pickle
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from sdk_files import facts, lines, slowly

from flopledger_sdk import Run, _outbox, _recorder, _stall

from live import wait_for
from sdk_records import CONFIG
from support import only_job, per_gpu


def test_the_three_lines_give_a_ledger_and_mfu(runs_folder):
    with Run("a run/../'x'", model=CONFIG, precision="bf16") as run:
        with run.restore():
            time.sleep(0.05)
        for step, batch in enumerate(run.watch(slowly(4, 0.02))):
            with run.step(step, tokens=batch.size):
                time.sleep(0.02)
                run.loss(np.float32(2.5))
        with run.checkpoint(step):
            time.sleep(0.06)
        with run.eval():
            list(run.watch(slowly(1, 0.07)))
    job = only_job(runs_folder, "--gpu", "H100")
    assert (job["job_id"], job["state"], job["steps"]) == ("a run/../'x'", "COMPLETED", 4)
    least = {
        "restore": 0.05,
        "data_wait": 0.08,
        "productive": 0.08,
        "checkpoint": 0.06,
        "eval": 0.07,
    }
    assert [name for name, seconds in least.items() if per_gpu(job)[name] < seconds] == []
    # Per token and layer: 12 h² of weights, and half of 128 keys; then the head.
    assert job["flops_per_token"] == 6 * (2 * (12 * 32**2 + 128 * 32) + 32 * 64)
    assert job["mfu"] == pytest.approx(
        job["tokens_per_s"] * job["flops_per_token"] / 989e12, rel=0.01
    )
    _, rows = facts(runs_folder)
    assert rows.filter(kind="loss")["value"].to_list() == [2.5] * 4


def test_watch_keeps_a_loaders_length_attributes_and_epochs():
    class Loader(list):
        sampler = "its sampler"

    with Run("r") as run:
        loader = run.watch(Loader([1, 2]))
        assert (len(loader), loader.sampler, list(loader), list(loader)) == (
            2,
            "its sampler",
            [1, 2],
            [1, 2],
        )
        assert next(run.watch(iter([7]))) == 7


def test_a_prefetching_threads_wait_is_not_the_trainers(runs_folder):
    with Run("r") as run, run.step(1):
        thread = threading.Thread(target=lambda: list(run.watch(slowly(1, 0.01))))
        thread.start()
        thread.join()
    assert facts(runs_folder)[1]["wait_us"].to_list() == [0]


def test_an_exception_passes_through_and_what_it_broke_is_not_recorded(runs_folder):
    def train():
        with Run("r") as run:
            with run.step(1):
                pass
            with run.step(2), run.checkpoint(1):
                raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        train()
    status, rows = facts(runs_folder)
    assert (status["state"], status["reason"]) == ("FAILED", "OSError: No space left on device")
    assert rows.select("kind", "step").rows() == [("step", 1)]


def test_bad_values_never_reach_the_trainer(runs_folder, caplog):
    with Run("r", model=3, seq_len="long", flops_per_token="many") as run:
        for step, tokens in (
            ("one", "few"),
            (None, -5),
            (10**30, math.inf),
            (np.int32(4), np.int64(8)),
        ):
            with run.step(step, tokens=tokens):
                run.loss([1, 2])
        run.loss(math.nan)
    _, rows = facts(runs_folder)
    assert rows.filter(kind="step").select("step", "value").rows() == [(None, None)] * 3 + [(4, 8)]
    assert math.isnan(rows.filter(kind="loss")["value"].item())
    assert len(caplog.records) == 4  # the model, the number, the tokens and the loss: once each
    assert only_job(runs_folder)["steps"] == 4


@pytest.mark.parametrize("name", ["", " ", None, "x" * 201])
def test_a_run_needs_a_name(name):
    with pytest.raises(ValueError, match="needs a name"):
        Run(name)


def test_a_closed_run_leaves_nothing_behind():
    before = signal.getsignal(signal.SIGTERM), list(gc.callbacks), set(threading.enumerate())
    run = Run("r")
    run.close()
    run.close()
    with run.step(1):
        pass
    assert (signal.getsignal(signal.SIGTERM), gc.callbacks) == before[:2]
    assert signal.set_wakeup_fd(-1) == -1
    wait_for(lambda: set(threading.enumerate()) <= before[2], "its threads to end")


def test_otel_sdk_disabled_turns_it_off(runs_folder, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with Run("r") as run, run.step(1):
        assert not any("flopledger" in gc_hook.__module__ for gc_hook in gc.callbacks)
    assert not runs_folder.exists()


def test_garbage_collection_is_booked_to_its_step(runs_folder):
    with Run("r") as run:
        gc.disable()
        try:
            for step in range(3):
                with run.step(step):
                    if step == 1:
                        gc.collect()
        finally:
            gc.enable()
    status, rows = facts(runs_folder)
    assert rows["gc_us"][2] == 0 < rows["gc_us"][1] <= status["longest_gc_us"]


def test_a_full_queue_drops_and_counts(runs_folder, monkeypatch):
    monkeypatch.setattr(_recorder, "MAX_ROWS", 10)
    with Run("r") as run:
        for step in range(1000):
            with run.step(step):
                pass
    status, rows = facts(runs_folder)
    assert status["dropped"] == 1000 - len(rows) > 900
    assert f"dropped {status['dropped']} records on rank 0" in " ".join(
        only_job(runs_folder)["notes"]
    )


def test_a_full_outbox_keeps_the_oldest_and_the_newest_and_warns_once(monkeypatch, caplog):
    class Sink:
        name, complaint, is_up = "there", "", False

        def write(self, records):
            if not self.is_up:
                raise OSError("refused")
            written.extend(records)

    monkeypatch.setattr(_outbox, "MAX_CHARS", 3)
    written, sink = [], Sink()
    outbox = _outbox.Outbox(sink)
    for record in "abcdefg":
        outbox.put(record, 10)
    wait_for(lambda: caplog.records, "the warning")
    outbox.drain(time.monotonic() + 0.05, is_last=True)
    sink.is_up = True
    outbox.drain(time.monotonic() + 30, is_last=True)
    outbox.close()
    assert ("".join(written), outbox.dropped) == ("abcg", 30)
    assert caplog.messages == ["flopledger: cannot write to there, and training goes on: refused"]


def test_a_large_jobs_rank_sums_its_steps_in_aligned_blocks(runs_folder, monkeypatch):
    monkeypatch.setenv("RANK", "77")
    monkeypatch.setenv("WORLD_SIZE", "16384")
    with Run("r") as run:
        for step in range(150):
            with run.step(step + 500, tokens=3):
                run.loss(1.0)
        with run.checkpoint():
            pass
    _, rows = facts(runs_folder)
    steps = rows.filter(kind="step").select("index", "step", "count", "value").rows()
    assert steps == [(63, 563, 64, 192), (127, 627, 64, 192), (149, 649, 22, 66)]
    assert rows.filter(pl.col("kind") != "step").select("kind", "step").rows() == [
        ("checkpoint", 649)
    ]


def test_a_stall_is_reported_with_its_stack_and_taken_back():
    recorder = _recorder.Recorder(None)
    watch = _stall.StallWatch(recorder, None, None)
    watch.recent_steps_ns.append(20 * 10**9)
    assert not watch.check(recorder.progress_ns + 59 * 10**9)
    assert watch.check(recorder.progress_ns + 61 * 10**9)
    assert any("in test_a_stall_is_reported" in frame for frame in watch.report["stack"])
    assert not watch.check(recorder.progress_ns + 62 * 10**9)
    recorder.progress_ns += 63 * 10**9
    assert watch.check(recorder.progress_ns)
    assert watch.report is None


def test_collectives_that_go_on_are_progress_and_pytorchs_timeout_bounds_the_wait():
    recorder = _recorder.Recorder(SimpleNamespace(rank=0))
    calls = []
    flight = SimpleNamespace(enqueued=calls.copy, timeout_s=30, pending=lambda rank: None)
    watch = _stall.StallWatch(recorder, flight, None)
    began_ns = recorder.progress_ns
    for second in range(100):
        calls.append(second)
        assert not watch.check(began_ns + second * 10**9)
    assert not watch.check(began_ns + 108 * 10**9)
    assert watch.check(began_ns + 110 * 10**9)


def test_a_record_is_strict_json(runs_folder):
    with Run("r") as run, run.step(1):
        run.loss(math.inf)
    assert [json.loads(line, parse_constant=pytest.fail) for line in lines(runs_folder)]


def test_an_undecodable_path_in_an_error_does_not_cost_the_record(runs_folder):
    run = Run("r")
    with run.step(1):
        pass
    run.__exit__(OSError, OSError("cannot open /data/\udcff/\U0001f600"), None)
    status, rows = facts(runs_folder)
    assert (status["reason"], len(rows)) == ("OSError: cannot open /data/?/\U0001f600", 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda held: pickle.loads(pickle.dumps(held))])
def test_what_holds_a_run_can_be_copied_and_the_copy_records_nothing(runs_folder, clone):
    with Run("r") as run:
        twin, loader = clone((run, run.watch([1, 2])))
        with twin, twin.step(99):
            assert list(loader) == [1, 2]
        with run.step(1):
            pass
    assert facts(runs_folder)[1]["step"].to_list() == [1]


def test_a_watched_iterator_keeps_its_length():
    class Batches:
        def __len__(self):
            return 3

        def __next__(self):
            return 7

    with Run("r") as run:
        batches = run.watch(Batches())
        assert (len(batches), next(iter(batches))) == (3, 7)


@pytest.mark.parametrize(
    "where",
    [
        {"device": "cuda:0"},  # JAX
        {"device": "/job:localhost/replica:0/task:0/device:GPU:0"},
        {"placements": [SimpleNamespace(is_replicate=lambda: False)]},
    ],
)
def test_a_number_that_would_have_to_be_waited_for_is_not_read(runs_folder, caplog, where):
    number = type("Number", (), {"__float__": lambda self: 1.0, **where})()
    with Run("r") as run, run.step(1):
        run.loss(number)
    assert facts(runs_folder)[1]["kind"].to_list() == ["step"]
    assert "would" in caplog.messages[0]
