"""Loopback servers that hold a sender to each receiver's documented contract."""

import json
import re
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from flopledger.alerts.notice import Notice
from flopledger.alerts.symptoms import Subject, Suspects

from support import T0

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
ROUTING_KEY = "0123456789abcdef0123456789abcdef"
HIDDEN_PATH = "/services/T000/hush-hush"


def us(seconds):
    return round((T0 + seconds) * 10**6)


def notice(**changes):
    fields = {
        "alert_id": "a1",
        "revision": 1,
        "key": "a1",
        "kind": "opened",
        "alertname": "JobStalled",
        "severity": "critical",
        "subject": Subject("4711", None, "alps", "ada", "llm"),
        "symptom": "JobStalled",
        "start_us": us(-40),
        "time_us": us(0),
        "summary": "No progress since 20:26.",
        "action": "Run `scontrol requeue 4711`.",
        "suspects": Suspects((5,), ("n1",), ("GPU-5",), commands=("kubectl cordon n1",)),
        "lost_gpu_hours_per_hour": 512.0,
        "public_url": "https://ledger.example/ui/",
    }
    return Notice(**fields | changes)


def resolution(**changes):
    return notice(kind="resolved", revision=2, resolution="It is making progress.", **changes)


class Taken(NamedTuple):
    path: str
    headers: dict
    body: bytes
    status: int

    @property
    def json(self):
        return json.loads(self.body)


class Inbox:
    """It answers with `replies` in turn, and after those as the contract of `kind` says."""

    def __init__(self, kind="webhook", replies=(), port=0):
        self.kind, self.replies, self.requests, self.faults = kind, list(replies), [], []
        self.is_open = threading.Event()
        self.is_open.set()
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                inbox.is_open.wait(60)
                headers = {name.lower(): value for name, value in self.headers.items()}
                status, more, text = inbox._reply(self.command, self.path, headers, body)
                inbox.requests.append(Taken(self.path, headers, body, status))
                self.send_response(status)
                for name, value in {"Content-Length": len(text), **more}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(text)

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self._server.handle_error = lambda *arguments: None
        self.url = f"http://127.0.0.1:{self._server.server_port}{HIDDEN_PATH}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.is_open.set()
        self._server.shutdown()
        self._server.server_close()
        assert self.faults == []

    @property
    def accepted(self):
        return [request for request in self.requests if request.status < 300]

    def _reply(self, method, path, headers, body):
        if self.replies:
            reply = self.replies.pop(0)
            return reply if isinstance(reply, tuple) else (reply, {}, f"no {path}".encode())
        if method == "GET":
            return 200, {}, b""
        try:
            assert headers["content-type"] == "application/json"
            return CONTRACTS[self.kind](json.loads(body), path, headers, body), {}, b"ok"
        except Exception as error:
            self.faults.append((error, body[:2000]))
            return 400, {}, b"invalid_payload"


def _is_an_alert(alert):
    assert alert["labels"]["alertname"]
    for name, value in (*alert["labels"].items(), *alert["annotations"].items()):
        assert re.fullmatch(r"[a-zA-Z_]\w*", name, re.ASCII)
        assert isinstance(value, str)
        assert value
    return datetime.fromisoformat(alert["startsAt"]), datetime.fromisoformat(alert["endsAt"])


def _webhook(message, path, headers, body):
    assert len(body) < 20_000
    assert "." not in headers["webhook-id"]
    assert headers["webhook-timestamp"].isdecimal()
    assert (message["version"], message["truncatedAlerts"]) == ("4", 0)
    assert {"groupKey", "receiver", "groupLabels", "commonLabels", "externalURL"} <= set(message)
    for alert in message["alerts"]:
        start, end = _is_an_alert(alert)
        assert message["commonAnnotations"].items() <= alert["annotations"].items()
        assert alert["status"] == message["status"] == ("firing" if end.year == 1 else "resolved")
        assert end.year == 1 or start <= end
        assert {"generatorURL", "fingerprint"} <= set(alert)
    return 200


def _slack(message, path, headers, body):
    assert 0 < len(message["text"]) <= 40_000
    assert len(message["blocks"]) <= 50
    for block in message["blocks"]:
        assert len(block.get("fields", ())) <= 10
        assert block["type"] != "header" or block["text"]["type"] == "plain_text"
        most = 150 if block["type"] == "header" else 3000 if "text" in block else 2000
        for text in block.get("fields") or [block["text"]]:
            assert 0 < len(text["text"]) <= most
            assert not re.search(r"<(?!https?://)|&(?!amp;|lt;|gt;)", text["text"])
    assert not re.search(r"[<>]", message["text"])
    return 200


def _pagerduty(event, path, headers, body):
    assert len(body) <= 512_000
    assert len(event["routing_key"]) == 32
    assert 0 < len(event["dedup_key"]) <= 255
    if event["event_action"] != "resolve":
        payload = event["payload"]
        assert event["event_action"] == "trigger"
        assert 0 < len(payload["summary"]) <= 1024
        assert payload["source"]
        assert payload["severity"] in ("critical", "error", "warning", "info")
        assert all(link["href"].startswith("http") for link in event.get("links", ()))
    return 202


def _alertmanager(alerts, path, headers, body):
    assert path == f"{HIDDEN_PATH}/api/v2/alerts"
    assert all(start <= end for start, end in map(_is_an_alert, alerts))
    return 200


CONTRACTS = {
    "webhook": _webhook,
    "slack": _slack,
    "pagerduty": _pagerduty,
    "alertmanager": _alertmanager,
}
