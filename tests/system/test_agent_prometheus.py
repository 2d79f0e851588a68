"""A tenant's agent between a real Prometheus and a real service."""

import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import requests

from agent_support import agent_once
from daemons import daemon, free_ports, program, wait_for
from live import Service
from samples import exporter_line
from support import write

pytestmark = pytest.mark.system


def test_each_scrape_arrives_once_under_its_own_time(store, tmp_path):
    lines = [exporter_line("DEV_POWER_USAGE", 600 + gpu, gpu, Hostname="n1") for gpu in (0, 1)]
    write(tmp_path / "pages" / "metrics", "".join(lines) + "go_goroutines 9\n")
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"

    def scrapes_ms():
        try:
            query = {"query": 'DCGM_FI_DEV_POWER_USAGE{gpu="1"}[1h]'}
            answer = requests.get(f"{url}/api/v1/query", query, timeout=30).json()
        except (OSError, ValueError):
            return []
        return [round(t * 1000) for series in answer["data"]["result"] for t, _ in series["values"]]

    pages = partial(SimpleHTTPRequestHandler, directory=tmp_path / "pages")
    with HTTPServer(("127.0.0.1", 0), pages) as exporter, Service(store) as service:
        threading.Thread(target=exporter.serve_forever, daemon=True).start()
        targets = [{"targets": [f"127.0.0.1:{exporter.server_port}"]}]
        scraping = {"job_name": "gpus", "scrape_interval": "1s", "static_configs": targets}
        write(tmp_path / "prometheus.yml", json.dumps({"scrape_configs": [scraping]}))
        command = [
            program("prometheus", "install-kubernetes"),
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        flags = ["--no-slurm", "--tenant", "--prometheus", url, "--prometheus-delay-s=0"]
        with daemon(command, tmp_path / "prometheus.log"):
            wait_for("two scrapes", lambda: len(scrapes_ms()) >= 2)
            exporter.shutdown()
            exporter.server_close()
            scraped_ms = scrapes_ms()
            said = agent_once(
                service, tmp_path / "a", *flags, "--prometheus-selector=gpu=", status=1
            )
            assert "Prometheus refused the query" in said
            for _ in range(2):
                agent_once(service, tmp_path / "a", *flags, '--prometheus-selector=gpu="1"')
        rows = service.rows(
            "SELECT toUnixTimestamp64Milli(time) AS ms, power_w FROM gpu_metrics ORDER BY ms"
        )
    assert [(int(row["ms"]), row["power_w"]) for row in rows] == [(ms, 601) for ms in scraped_ms]
