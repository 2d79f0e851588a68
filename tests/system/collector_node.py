"""The real collector on the shipped configuration, pointed only at what a test set up."""

import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from daemons import daemon, program
from support import ROOT

CONFIGS = ROOT / "ingest" / "collector"


def otelcol(*arguments, env):
    command = [program("otelcol", "install-collector"), *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


@contextmanager
def http_server(answer):
    """`answer` takes the request's handler, and gives a status, a content type and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, content_type, body = answer(self)
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@dataclass
class Exporter:
    """Serves a page until told to stop, and counts how often."""

    page: bytes | None = b""
    scrapes: int = 0

    def answer(self, request):
        if (page := self.page) is None:
            return 503, "text/plain", b""
        self.scrapes += 1
        return 200, "text/plain; version=0.0.4", page


@dataclass
class Node:
    folder: Path
    name: str
    exporter: Exporter = field(default_factory=Exporter)

    @property
    def files(self):
        return self.folder / "files"

    @property
    def kernel_log(self):
        return self.folder / "kern.log"

    @contextmanager
    def collector(self, endpoint, *overlays, **settings):
        self.files.mkdir(parents=True, exist_ok=True)
        command = [
            program("otelcol", "install-collector"),
            "--feature-gates=stanza.synchronousLogEmitter",
            *(f"--config={CONFIGS / name}" for name in ("node.yaml", *overlays)),
            # Its own metrics would take a fixed port.
            "--set=service.telemetry.metrics.level=none",
        ]
        with http_server(self.exporter.answer) as exporter:
            values = {
                "node": self.name,
                "endpoint": endpoint,
                "dcgm_exporter": exporter,
                "scrape_interval": "1s",
                "state_dir": self.folder / "state",
                "trace_dir": self.files,
                "log_dir": self.files,
                "kernel_log": self.kernel_log,
            }
            env = {f"FLOPLEDGER_{k.upper()}": str(v) for k, v in (values | settings).items()}
            with daemon(command, self.folder / "collector.log", env) as process:
                yield process


def append(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data.encode() if isinstance(data, str) else data)
