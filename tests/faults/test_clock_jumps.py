"""A running service whose clock jumps, while its senders' stay right.

The engine reads the kernel's clock itself, so `test_clock.py` has the store's side.
"""

import os
import sys
import time

import pytest

from alert_support import Inbox
from live import Service, events_request, metrics_request, point, wait_for
from support import write

pytestmark = [pytest.mark.embedded, pytest.mark.system]

SITE = """import pathlib, time
offset, true_ns = pathlib.Path(__file__).with_name("offset"), time.time_ns
time.time_ns = lambda: true_ns() + int(offset.read_text()) * 86_400 * 10**9
time.time = lambda: time.time_ns() / 1e9
"""
QUICK = '[[alert_rule]]\nname = "JobStalled"\nmin_s = 3\ngaps = 1\nresolve_after_s = 1\n'


class Trainer:
    def __init__(self, service):
        self.service, self.steps, began_s = service, 0, time.time() - 20
        start = {"job": "j", "event": "start", "time": began_s, "gpus": 1, "hosts": "n1"}
        service.send(events_request([start, *(self._step(began_s + n) for n in range(1, 21))]))

    def _step(self, time_s):
        self.steps += 1
        return {"job": "j", "event": "step", "step": self.steps, "time": time_s, "duration_s": 1}

    def report(self, *, is_working):
        busy = point("DCGM_FI_DEV_GPU_UTIL", time.time(), 99.0, gpu="0")
        self.service.send(metrics_request([busy], "n1"))
        if is_working:
            self.service.send(events_request([self._step(time.time())]))


def test_a_page_is_resolved_and_results_are_right_after_jumps_both_ways(store, tmp_path):
    site = write(tmp_path / "site" / "sitecustomize.py", SITE).parent

    def set_clock(off_days):
        write(site / "offset.new", str(off_days)).replace(site / "offset")

    def wait_until_told(status):
        def is_told():
            trainer.report(is_working=status == "resolved")
            return inbox.accepted and inbox.accepted[-1].json["status"] == status

        wait_for(is_told, f"a page that is {status}", every_s=0.5)

    set_clock(0)
    with Inbox() as inbox:
        flags = "--webhook", inbox.url, "--config", write(tmp_path / "settings.toml", QUICK)
        service = Service(store, *flags, "--analysis-interval-s", 0.5)
        service.environment = {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
        with service:
            trainer = Trainer(service)
            wait_until_told("firing")
            for jumps, off_days in enumerate((400, 0, -400, 0), 1):
                set_clock(off_days)
                trainer.report(is_working=True)
                assert service.rows("SELECT steps FROM jobs") == [{"steps": trainer.steps}]
                wait_for(lambda n=jumps: service.log().count("clock jumped") == n, "the alerts")
            wait_until_told("resolved")
            (job,) = service.rows("SELECT state, gpu_hours FROM jobs")
            assert (job["state"], job["gpu_hours"] < 0.2) == ("RUNNING", True)
    assert "Traceback" not in service.log()
