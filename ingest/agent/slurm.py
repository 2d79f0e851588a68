"""Slurm's jobs and nodes as events. An attempt is known by its cluster, raw id and Submit."""

import hashlib
import logging
import os
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import JOB_LABELS
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import expand_gpu_indices, expand_hosts, short_host
from flopledger.ingest.agent import slurm_commands
from flopledger.ingest.agent.encoding import event_requests
from flopledger.ingest.agent.slurm_nodes import HostFinder, same_host
from flopledger.ingest.agent.state import AgentError, State
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.schedulers import slurm_jobs
from flopledger.ingest.schedulers.outages import Event
from flopledger.ingest.schedulers.slurm_values import tres_gpus

_log = logging.getLogger(__name__)
Entry = dict[str, Any]

_DAY_S = 86_400
# Records can reach the database long after the times that they carry.
_OVERLAP_S = 3600
_NARROWEST_S = 60
_IDS_IN_A_CALL = 500
_ENDING = ("state", "reason", "exit_code", "signal", "failed_node")


class SlurmJobs:
    name = "slurm"

    def __init__(
        self,
        state: State,
        backfill_days: float,
        only_uid: int | None = None,
        find_host: HostFinder = same_host,
    ) -> None:
        self._state = state
        self._backfill_s = round(backfill_days * _DAY_S)
        self._whose = "--allusers" if only_uid is None else f"--uid={only_uid}"
        self._find_host = find_host
        self._warned: set[str] = set()
        self._is_catching_up = False
        self._widest_s = 2 * _DAY_S

    @cached_property
    def _configuration(self) -> dict[str, str]:
        return slurm_commands.configuration()

    def _warn_of_hidden_jobs(self) -> None:
        stated = self._configuration
        # SlurmUser is printed as `slurm(64030)`.
        sees_all = not os.getuid() or f"({os.getuid()})" in stated.get("SlurmUser", "")
        if "jobs" in stated.get("PrivateData", "") and self._whose == "--allusers" and not sees_all:
            self._warn(
                "PrivateData hides other users' jobs, so they are left out unless the agent's "
                "user is a Slurm operator"
            )

    @cached_property
    def _tracks_gpus(self) -> bool:
        if "gres/gpu" in self._configuration.get("AccountingStorageTRES", ""):
            return True
        self._warn(
            "AccountingStorageTRES lacks gres/gpu, so only jobs that the agent sees running "
            "get a GPU count"
        )
        return False

    def poll(self) -> bool:
        self._warn_of_hidden_jobs()
        now_s = int(time.time())
        place = self._state.load(self.name)
        span = place.pop("span", {"first_s": now_s, "from_s": now_s - _OVERLAP_S, "to_s": now_s})
        horizon_s = span["first_s"] - self._backfill_s
        # History comes a day at a time, in turn with the present.
        if self._is_catching_up and span["from_s"] > horizon_s:
            from_s = max(horizon_s, span["from_s"] - _DAY_S)
            events = self._history(from_s, span["from_s"], place)
            span["from_s"] = from_s
        else:
            to_s = min(now_s, span["to_s"] + _DAY_S)
            events = self._present(min(span["to_s"], now_s) - _OVERLAP_S, to_s, now_s, place)
            span["to_s"] = to_s
        self._state.save(self.name, place | {"span": span}, event_requests(events))
        has_more = span["from_s"] > horizon_s or span["to_s"] < now_s - _OVERLAP_S
        self._is_catching_up = has_more and now_s - span["to_s"] < 60
        return bool(has_more)

    def logs(self) -> dict[str, str]:
        """The output files of recent jobs, each with the job that wrote to it last."""
        entries = (entry for entry in self._state.load(self.name).values() if "job" in entry)
        return {
            path: entry["job"]
            for entry in sorted(entries, key=lambda entry: entry["detail"].get("start", ""))
            for path in entry["detail"].get("logs", ())
        }

    def _window(self, from_s: int, to_s: int) -> list[dict[str, str]]:
        """In as many pieces as slurmdbd asks for, so a record can come twice."""
        records: list[dict[str, str]] = []
        while True:
            until_s = min(to_s, from_s + self._widest_s)
            start, end = (f"{datetime.fromtimestamp(s, UTC):%FT%T}" for s in (from_s, until_s))
            try:
                records += slurm_commands.accounting(
                    self._whose, f"--starttime={start}", f"--endtime={end}"
                )
            except AgentError as error:
                if until_s - from_s <= _NARROWEST_S or not slurm_commands.is_too_much(error):
                    raise
                self._widest_s = (until_s - from_s) // 2
                continue
            if until_s == to_s:
                return records
            from_s = until_s - 1  # the ends of a window are not both inclusive

    def _history(self, from_s: int, to_s: int, place: dict[str, Entry]) -> list[Event]:
        records = _keyed(self._window(from_s, to_s))
        ended = {k: one for k, one in records.items() if k not in place and _has_time(one["end"])}
        rows = self._rows(ended).values()
        return [event for row in rows for event in self._events(row, {"detail": {}})]

    def _present(self, from_s: int, to_s: int, now_s: int, place: dict[str, Entry]) -> list[Event]:
        records = _keyed(self._window(from_s, to_s + 1))
        awaited = {key for key, entry in place.items() if entry["is_open"]} - records.keys()
        ids = sorted({key.split("/")[1] for key in awaited})
        for at in range(0, len(ids), _IDS_IN_A_CALL):
            jobs = f"--jobs={','.join(ids[at : at + _IDS_IN_A_CALL])}"
            found = _keyed(slurm_commands.accounting(self._whose, jobs))
            records |= {key: record for key, record in found.items() if key in awaited}
        # After sacct, so that a job which sacct shows running is known to the controller.
        known = slurm_commands.controller_jobs()
        latest = {records[key]["jobidraw"]: key for key in sorted(records)}
        for key, record in records.items():
            entry = place.setdefault(key, {"job": record["jobid"], "detail": {}, "sent": ""})
            _add_detail(entry, record, known.get(record["jobidraw"], {}))
            entry["is_open"] = not _has_time(record["end"])
            is_latest = key == latest[record["jobidraw"]]
            if record["jobidraw"] in known and is_latest and entry["is_open"]:
                entry["seen_s"] = now_s
            elif entry["is_open"]:
                records[key] = self._runaway(record, entry)
        rows = self._rows({key: record for key, record in records.items() if record})
        events: list[Event] = []
        for key in records:
            entry = place[key]
            own = self._events(rows[key], entry) if key in rows else []
            entry["is_open"] &= bool(own)
            digest = hashlib.sha256(repr(own).encode()).hexdigest()[:16]
            events += own if digest != entry["sent"] else []
            entry["sent"] = digest
        for key in place.keys() - records.keys():
            del place[key]
        return events

    def _runaway(self, record: dict[str, str], entry: Entry) -> dict[str, str]:
        """It ends when it was last seen. A true end that arrives later is later, and wins."""
        self._warn(
            f"job {record['jobid']} has no end in sacct, but the controller does not know it; "
            "see `sacctmgr show runawayjobs`"
        )
        return record | {"end": str(entry["seen_s"]), "state": ""} if "seen_s" in entry else {}

    def _rows(self, records: dict[str, dict[str, str]]) -> dict[str, dict[str, Any]]:
        """As a saved file's would be, and with the GPUs that each `asked` for."""
        keys, rows = list(records), {}
        cells = slurm_jobs.cells_of(enumerate(records.values()))
        for row in slurm_jobs.parse(cells, TimeReader()).rows.iter_rows(named=True):
            key = keys[row["line"]]
            try:
                if row["fault"]:
                    raise InputError(row["fault"])
                rows[key] = row | {"asked": tres_gpus(records[key]["reqtres"]).number}
            except InputError as error:
                self._warn(f"job {row['job']} is left out: {error}")
        return rows

    def _events(self, row: dict[str, Any], entry: Entry) -> list[Event]:
        detail = entry["detail"]
        has_run = row["start"] is not None and bool(row["hosts"])
        if not self._tracks_gpus:
            row["gpus"] = detail.get("gpus")
        # A job that ran with an unknown number of GPUs is kept.
        has_no_gpus = row["gpus"] == 0 if has_run else not row["asked"]
        if row["submit"] is None or has_no_gpus:
            return []
        row["gpu_model"] = row["gpu_model"] or detail.get("gpu_model")
        row |= detail.get("labels", {})
        common = {name: row.get(name) for name in ("job", "cluster", "raw_id", *JOB_LABELS)}
        common["allocation"] = f"{row['raw_id']}@{row['submit'] // US_PER_S}"

        def event(name: str, **more: Any) -> Event:
            return common | {"event": name, "time": row[name] // US_PER_S, **more}

        events = [event("submit")]
        if has_run:
            events.append(event("start", gpus=row["gpus"], **self._placement(row, entry)))
        if row["end"] is not None:
            ending = {name: row[name] for name in _ENDING}
            if node := row["failed_node"]:
                ending["failed_node"] = entry.get("machines", {}).get(node, node)
            events.append(event("end", **ending))
        return events

    def _placement(self, row: dict[str, Any], entry: Entry) -> dict[str, str]:
        """On Kubernetes a Slurm node is a pod, and telemetry names the machine under it."""
        nodes, start_s = expand_hosts(row["hosts"]), row["start"] // US_PER_S
        indices = entry["detail"].get("gpu_indices", "")
        if "machines" not in entry:
            found = {node: self._find_host(node, start_s) for node in nodes}
            entry["machines"] = {node: host for node, host in found.items() if host != node}
        if not (machines := entry["machines"]):
            return {"hosts": row["hosts"], "gpu_indices": indices}
        held = expand_gpu_indices(indices)
        return {
            "hosts": ",".join(machines.get(node, node) for node in nodes),
            "gpu_indices": ";".join(
                f"{machines.get(node, node)}:{','.join(map(str, sorted(own)))}"
                for node in nodes
                if (own := held.get(short_host(node)))
            ),
        }

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("slurm: %s", message)


def _has_time(text: str) -> bool:
    return text.isdecimal() and text != "0"


def _keyed(records: Iterable[dict[str, str]]) -> dict[str, dict[str, str]]:
    """An array's waiting tasks are one record, `12_[4-9%2]`, which is no job yet."""
    return {
        f"{record['cluster']}/{record['jobidraw']}/{record['submit']}": record
        for record in records
        if "[" not in record["jobid"]
    }


def _add_detail(entry: Entry, record: dict[str, str], detail: dict[str, Any]) -> None:
    """The controller knows only a job's latest attempt."""
    if not _has_time(record["start"]) or detail.get("start") != record["start"]:
        return
    try:
        is_placed_so = detail.get("hosts") == sorted(set(expand_hosts(record["nodelist"])))
    except InputError:
        return
    always = ("start", "labels", "logs")
    entry["detail"] |= {k: v for k, v in detail.items() if k in always or is_placed_so}
    entry["detail"].pop("hosts", None)
