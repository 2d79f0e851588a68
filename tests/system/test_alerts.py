"""A real `serve` pages over loopback, and Debian's Alertmanager takes its alerts."""

import signal
import threading
import time
from contextlib import contextmanager
from datetime import datetime

import pytest
import urllib3
from standardwebhooks import Webhook

from alert_support import SECRET, Inbox
from daemons import daemon, program
from live import Service, events_request, free_ports, metrics_request, point, wait_for
from support import run, write

pytestmark = [pytest.mark.system, pytest.mark.embedded]
QUICK = '[[alert_rule]]\nname = "JobStalled"\nmin_s = 3\ngaps = 1\nresolve_after_s = 2\n'


class Trainer:
    """Steps of 2 s, and its node's collector, which scrapes every 15 s by default."""

    def __init__(self, service, job, scrape_s=15):
        self.service, self.job, self.scrape_s = service, job, scrape_s
        self.step, self.stepped_s = 20, time.time()
        self.working, self._over = threading.Event(), threading.Event()
        start = {"event": "start", "time": self.stepped_s - 100, "gpus": 512, "hosts": "n1"}
        earlier = [self._step(n, self.stepped_s - 2 * (20 - n)) for n in range(1, 21)]
        service.send(events_request([start | {"job": job, "user": "ada"}, *earlier]))

    def _step(self, step, time_s):
        return {"job": self.job, "event": "step", "step": step, "time": time_s, "duration_s": 2}

    def _run(self):
        scraped_s = 0
        while not self._over.wait(0.1):
            try:
                if (now_s := time.time()) >= scraped_s + self.scrape_s:
                    busy = point("DCGM_FI_DEV_GPU_UTIL", now_s, 100.0, gpu="0")
                    self.service.send(metrics_request([busy], "n1"))
                    scraped_s = now_s
                if self.working.is_set() and now_s >= self.stepped_s + 2:
                    self.service.send(events_request([self._step(self.step + 1, now_s)]))
                    self.step, self.stepped_s = self.step + 1, now_s
            except urllib3.exceptions.HTTPError:
                pass  # the service is being restarted

    @contextmanager
    def reporting(self):
        thread = threading.Thread(target=self._run)
        thread.start()
        try:
            yield self
        finally:
            self._over.set()
            thread.join()


def test_a_hang_pages_once_within_a_minute_and_resolves_when_steps_resume(store, tmp_path):
    config = write(
        tmp_path / "settings.toml", '[[alert_rule]]\nname = "JobStalled"\nresolve_after_s = 2'
    )
    with Inbox(replies=[503]) as inbox, Inbox() as monitor:
        flags = "--webhook", inbox.url, "--webhook-secret", SECRET, "--heartbeat-url", monitor.url
        with (
            Service(store, *flags, "--config", config) as service,
            Trainer(service, "4711").reporting() as trainer,
        ):
            wait_for(lambda: inbox.accepted, "the page")
            paged_after_s = time.time() - trainer.stepped_s
            print(f"paged {paged_after_s:.1f} s after the last step")
            assert 30 <= paged_after_s <= 60
            trainer.working.set()
            wait_for(
                lambda: service.rows("SELECT 1 FROM alerts WHERE delivered = 2"), "its resolution"
            )
            metrics = service.get(f"{service.otlp_url}/metrics").data.decode()
            views = (
                service.rows("SELECT * FROM alerts"),
                service.rows("SELECT * FROM alert_deliveries"),
            )
    assert [(one.status, one.json["status"]) for one in inbox.requests] == [
        (503, "firing"),
        (200, "firing"),
        (200, "resolved"),
    ]
    refused, page, _ = inbox.requests
    assert refused.headers["webhook-id"] == page.headers["webhook-id"]
    (alert,) = Webhook(SECRET).verify(page.body, page.headers)["alerts"]
    assert alert["labels"] == {"alertname": "JobStalled", "job_id": "4711", "severity": "critical"}
    assert alert["annotations"]["lost_gpu_hours_per_hour"] == "512"
    assert alert["generatorURL"] == f"{service.dashboard_url}/job?job=4711"
    assert 'flopledger_alert_deliveries_total{outcome="retrying",receiver="webhook"} 1.0' in metrics
    assert monitor.requests
    for secret in ("hush", SECRET):
        assert secret not in f"{service.log()} {metrics} {views}"


def test_a_page_outlives_kill_9_under_the_same_id(store, tmp_path):
    config = write(tmp_path / "settings.toml", QUICK)
    with Inbox(replies=[503] * 1000) as inbox:
        flags = "--webhook", inbox.url, "--config", config, "--analysis-interval-s", 1
        with Service(store, *flags) as service, Trainer(service, "4711", 1).reporting():
            failing = "SELECT delivery_error FROM alerts WHERE failed_deliveries = 1"
            (row,) = wait_for(lambda: service.rows(failing), "a failed delivery")
            assert row == {"delivery_error": "webhook: HTTP 503 Service Unavailable"}
            service.stop(signal.SIGKILL)
            inbox.replies.clear()
            service.start()
            wait_for(lambda: inbox.accepted, "the page")
            assert run("alerts", "silence", "--job", "4711", "--store", store).exit_code == 0
            silenced = "SELECT delivered FROM alerts WHERE silenced_until IS NOT NULL"
            assert wait_for(lambda: service.rows(silenced), "the silence") == [{"delivered": 1}]
            assert len(service.rows("SELECT 1 FROM alerts")) == 1
    assert len(inbox.accepted) == 1
    assert len({(one.headers["webhook-id"], one.body) for one in inbox.requests}) == 1


def test_alertmanager_accepts_an_alert_keeps_it_firing_and_resolves_it(store, tmp_path):
    binary, (port,) = program("prometheus-alertmanager", "install-alertmanager"), free_ports(1)
    url = f"http://127.0.0.1:{port}"

    def active():
        try:
            return urllib3.request("GET", f"{url}/api/v2/alerts", retries=False).json()
        except urllib3.exceptions.HTTPError:
            return None

    with Inbox() as inbox:
        # It forwards with no webhook-id, so the inbox's contract is not asked.
        inbox.replies = [200] * 100
        route = "route: {receiver: a, group_wait: 0s, group_interval: 1s}"
        receivers = f"receivers: [{{name: a, webhook_configs: [{{url: '{inbox.url}'}}]}}]"
        command = [
            *(binary, "--config.file", write(tmp_path / "am.yml", f"{route}\n{receivers}")),
            *(f"--storage.path={tmp_path}", f"--web.listen-address=127.0.0.1:{port}"),
            "--cluster.listen-address=",
        ]
        receiver = f'[[alert_receiver]]\ntype = "alertmanager"\nurl = "{url}"\nresend_s = 1.5\n'
        flags = (
            "--config",
            write(tmp_path / "settings.toml", QUICK + receiver),
            "--analysis-interval-s",
            1,
        )
        with (
            daemon(command, tmp_path / "am.log"),
            Service(store, *flags) as service,
            Trainer(service, "<!channel> 日本", 1).reporting() as trainer,
        ):
            (first,) = wait_for(active, "the alert")
            time.sleep(7)  # it would have lapsed after 6 s
            (later,) = active()
            assert [one.json["status"] for one in inbox.requests] == ["firing"]
            trainer.working.set()
            wait_for(lambda: inbox.requests[-1].json["status"] == "resolved", "its resolution")
            # The trainer stops before the service does, which may then page for a new stall.
            ended = inbox.requests[-1].json["alerts"][0]["endsAt"]
            (row,) = service.rows("SELECT toUnixTimestamp64Milli(end) AS end_ms FROM alerts")
            assert active() == []
    assert first["labels"]["job_id"] == "<!channel> 日本"
    assert (later["startsAt"], later["endsAt"] > first["endsAt"]) == (first["startsAt"], True)
    assert round(datetime.fromisoformat(ended).timestamp() * 1000) == row["end_ms"]
