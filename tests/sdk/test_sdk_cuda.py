"""The bookkeeping of CUDA events and tensors."""

import sys
import threading
from types import SimpleNamespace

import pytest
from sdk_files import facts, slowly

from flopledger_sdk import Run

MS = 1000


class StandInCuda:
    """Follows the documented behaviour of `torch.cuda`, and has no way to synchronise. It checks
    our bookkeeping only: no GPU has run this path."""

    def __init__(self):
        self.now_ms, self.reached_ms, self.is_capturing = 0, -1, False
        self.threads, self.devices, self.reserved = set(), set(), {3: 2**30}
        cuda = self

        class Event:
            def __init__(self, enable_timing):
                assert not cuda.is_capturing

            def record(self, stream):
                cuda.devices.add(stream)
                self.at_ms = cuda.now_ms

            def query(self):
                cuda.threads.add(threading.get_ident())
                return self.at_ms <= cuda.reached_ms

            def elapsed_time(self, other):
                assert other.query()
                return other.at_ms - self.at_ms

        self.Event = Event

    def is_initialized(self):
        return True

    def current_device(self):
        return 0  # the trainer never called set_device

    def device_count(self):
        return 8

    def memory_reserved(self, device):
        return self.reserved.get(device, 0)

    def current_stream(self, device):
        return device

    def get_device_properties(self, device):
        return SimpleNamespace(name="NVIDIA H100 80GB HBM3", uuid="aa0")

    def is_current_stream_capturing(self):
        return self.is_capturing

    def tensor(self, number, device=3, elements=1):
        cuda, ready_ms = self, self.now_ms

        class Copy:
            def __float__(self):
                assert ready_ms <= cuda.reached_ms
                return number

        def to(target, non_blocking):
            assert (target, non_blocking, cuda.is_capturing) == ("cpu", True, False)
            return Copy()

        return SimpleNamespace(is_cuda=True, device=device, numel=lambda: elements, to=to)


@pytest.fixture
def cuda(monkeypatch):
    cuda = StandInCuda()
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    return cuda


def test_gpu_times_and_tensors_are_read_later(runs_folder, cuda, caplog):
    with Run("r") as run:
        for step, _ in enumerate(run.watch(slowly(5, 0.005))):
            cuda.now_ms += 2 * (step == 2)  # only here does the GPU run dry
            cuda.is_capturing = step == 3
            with run.step(step, tokens=8 if step == 3 else cuda.tensor(8.0)):
                cuda.now_ms += 100 + step
                run.loss(cuda.tensor(float(step)))
            cuda.is_capturing, cuda.reached_ms = False, cuda.now_ms - 50
        cuda.reached_ms = cuda.now_ms
    status, rows = facts(runs_folder)
    steps = rows.filter(kind="step")
    assert steps["gpu_us"].to_list() == [100 * MS, 101 * MS, 102 * MS, None, 104 * MS]
    assert steps["wait_us"].to_list()[1:3] == [0, 2 * MS]
    assert steps["value"].to_list() == [8] * 5
    assert rows.filter(kind="loss").select("index", "value").rows() == [
        (n, n) for n in (0, 1, 2, 4)
    ]
    assert (status["gpu_index"], status["gpu_uuid"]) == (3, "GPU-aa0")
    assert (cuda.threads, cuda.devices, caplog.messages) == ({threading.get_ident()}, {3}, [])


def test_a_loss_on_another_gpu_is_awaited_on_that_gpu(cuda):
    with Run("r") as run, run.step(1):
        run.loss(cuda.tensor(2.0, device=5))
    assert cuda.devices == {3, 5}


def test_a_loss_of_many_elements_does_not_end_the_gpus_times(runs_folder, cuda, caplog):
    cuda.reached_ms = 10**6
    with Run("r") as run:
        for step in range(2):
            with run.step(step):
                cuda.now_ms += 7
                run.loss(cuda.tensor(None, elements=4))
    assert facts(runs_folder)[1]["gpu_us"].to_list() == [7 * MS] * 2
    assert ["4 elements" in message for message in caplog.messages] == [True]


def test_a_gpu_that_the_trainer_does_not_use_is_left_alone(runs_folder, cuda):
    cuda.reserved = {}
    with Run("r") as run, run.step(1):
        pass
    assert (cuda.devices, facts(runs_folder)[0]["gpu_uuid"]) == (set(), "")


def test_a_disabled_run_makes_no_event(cuda, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with Run("r") as run, run.step(1):
        run.loss(cuda.tensor(2.0))
    assert cuda.devices == set()
