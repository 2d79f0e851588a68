"""Take `ncclras` snapshots of the jobs that the service says have stalled."""

import logging
import re
import shlex
import time
from pathlib import Path
from typing import Any

from flopledger.core.options import Options
from flopledger.ingest.agent.commands import output_of
from flopledger.ingest.agent.dumps import Importer, import_files
from flopledger.ingest.agent.http import ask, refusal
from flopledger.ingest.agent.state import AgentError, State

_log = logging.getLogger(__name__)
# Counts prove a hang only by standing still, so one snapshot is not enough.
_SNAPSHOTS = 3
_HOSTS_TRIED = 3
# These become another program's arguments, and through ssh a shell's.
_PLAIN_WORD = re.compile(r"[A-Za-z0-9][\w./+-]*", re.ASCII)


class Stalls:
    name = "ncclras"

    def __init__(
        self,
        state: State,
        endpoint: str,
        token: str | None,
        command: str,
        importer: Importer,
        tz: str | None,
    ) -> None:
        self._state, self._url, self._token = state, endpoint + "/v1/stalled", token
        self._words, self._importer, self._tz = shlex.split(command), importer, tz

    def poll(self) -> bool:
        response = ask("GET", self._url, self._token, "the service")
        if response.status_code != 200:
            raise refusal(response, "the service", "FLOPLEDGER_WRITE_TOKEN")
        try:
            jobs = response.json()["jobs"]
        except (ValueError, KeyError, TypeError):
            raise AgentError("the answer is not the service's; check --endpoint") from None
        before = self._state.load(self.name)
        tries, waiting = {}, before.get("waiting", {})
        for job in jobs:
            stall = f"{job['job_id']}@{job['since']}"
            tries[stall] = before.get("tries", {}).get(stall, 0)
            if tries[stall] < _SNAPSHOTS:
                tries[stall] += 1
                if path := self._take(job):
                    waiting[str(path)] = job["job_id"]
        self._state.save(self.name, {"tries": tries, "waiting": waiting})
        for name, job_id in list(waiting.items()):
            import_files(self._importer, [Path(name)], Options(job=job_id, tz=self._tz))
            del waiting[name]
            self._state.save(self.name, {"tries": tries, "waiting": waiting})
            Path(name).unlink(missing_ok=True)
        return False

    def _take(self, job: dict[str, Any]) -> Path | None:
        """Any of a job's hosts answers for all of it, but the first may be the one that died."""
        fault = "the service knows none of its hosts"
        for host in job["hosts"][:_HOSTS_TRIED]:
            try:
                snapshot = output_of(self._command(job["job_id"], host), timeout_s=60)
            except AgentError as error:
                fault = str(error)
                continue
            path = self._state.folder / "snapshots" / f"ncclras_t{time.time_ns()}.json"
            path.parent.mkdir(exist_ok=True)
            path.write_text(snapshot, encoding="utf-8")
            return path
        _log.warning("ncclras: no snapshot of job %r: %s", job["job_id"], fault)
        return None

    def _command(self, job_id: str, host: str) -> list[str]:
        words = self._words
        for blank, value in (("{job}", job_id), ("{host}", host)):
            if any(blank in word for word in words) and not _PLAIN_WORD.fullmatch(value):
                raise AgentError(f"{value[:80]!r} is not safe to put in a command")
            words = [word.replace(blank, value) for word in words]
        return words
