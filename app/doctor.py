"""`doctor`: which sources are arriving, which are not, and what each would add."""

from dataclasses import dataclass
from typing import Any

import click
import orjson
import polars as pl

from flopledger.core.errors import FlopledgerError
from flopledger.core.facts import LIVE_TRAINER
from flopledger.core.hosts import short_host
from flopledger.core.results import JOBS
from flopledger.core.sdk import SDK_FORMAT
from flopledger.dashboards.checkup import render_checkup
from flopledger.ingest.formats import FORMATS
from flopledger.ingest.otlp import fabric
from flopledger.sql import health
from flopledger.sql.expiry import EXPIRING_TABLES, RETENTION_STATE
from flopledger.sql.publishing import read_state
from flopledger.sql.store import Store, open_store

STALE_AFTER_S = 300
_MAX_NAMED_HOSTS = 10
_YEAR_DAYS = 365


@dataclass(frozen=True)
class _Source:
    name: str
    formats: tuple[str, ...]
    adds: str
    how: str
    is_steady: bool
    """It sends all the time, so silence means that it has stopped."""
    is_extra: bool = False
    """Most clusters do without it, so it is listed only once it has been seen."""


_SDK, _LOGS = "trainer SDK", "trainer logs"
SOURCES = (
    _Source(
        "job events",
        ("event_table", "sacct", "scontrol", "slurm_json", "kubernetes"),
        "the billed time, the queue, and which hosts' telemetry is whose",
        "Run `flopledger agent` beside Slurm or Kubernetes (docs/slurm.md, docs/kubernetes.md).",
        is_steady=False,
    ),
    _Source(
        _LOGS,
        (
            LIVE_TRAINER,
            "log_pattern",
            "tensorboard",
            "trainer_state",
            *(found.name for found in FORMATS if found.parse_line),
        ),
        "exact goodput and MFU",
        "Have the collector tail them (docs/collector.md), run `flopledger agent --tenant` "
        "(docs/tenant.md), or add the SDK to the trainer (docs/sdk.md).",
        is_steady=True,
    ),
    _Source(
        _SDK,
        (SDK_FORMAT,),
        "exact steps and phases on every rank",
        "Check FLOPLEDGER_ENDPOINT and the token in the trainer's environment (docs/sdk.md).",
        is_steady=True,
        is_extra=True,
    ),
    _Source(
        "GPU metrics",
        (
            "gpu_metrics",
            "dcgm_exporter",
            "amd_exporter",
            "prometheus_api",
            "grafana_csv",
            "dcgm_table",
            "dcgmi_dmon",
            "nvidia_smi",
        ),
        "the GPU's model, idle time, and an estimate of MFU for any job",
        "Have the collector scrape dcgm-exporter (docs/collector.md).",
        is_steady=True,
    ),
    _Source(
        "collectives",
        ("nccl_inspector", "profiler_trace", "bytedance_trace"),
        "the slow rank, and what it costs",
        "Add the lines from `flopledger env` to the job, and have the collector tail its files.",
        is_steady=True,
    ),
    _Source(
        "hang dumps",
        ("flight_recorder", "nccl_ras"),
        "the rank behind a hang",
        "Add the lines from `flopledger env` to the job, and have the agent watch its dump folder.",
        is_steady=False,
    ),
    _Source(
        "kernel log",
        ("kernel_log",),
        "each Xid, where DCGM shows only the latest",
        "Have the collector tail the kernel log (docs/collector.md).",
        is_steady=False,
    ),
    _Source(
        "NCCL logs",
        ("nccl_log", "nccl_inspector_metrics"),
        "each rank's host, and the watchdog's timeouts",
        "Set NCCL_DEBUG=INFO in the job (docs/formats.md).",
        is_steady=False,
        is_extra=True,
    ),
    _Source(
        "port counters",
        ("node_exporter", fabric.FORMAT_NAME),
        "evidence about a slow link",
        "Have the collector scrape node-exporter (docs/collector.md).",
        is_steady=True,
        is_extra=True,
    ),
    _Source(
        "node lists",
        ("sinfo", "inventory"),
        "racks, outages and drain commands",
        "Import `sinfo -N -l` or an inventory (docs/formats.md).",
        is_steady=False,
        is_extra=True,
    ),
    _Source(
        "node checks",
        ("nccl_tests", "dcgm_diag"),
        "nodes that fail or are slow under test",
        "Import the output of nccl-tests or `dcgmi diag -j` (docs/findings.md).",
        is_steady=False,
        is_extra=True,
    ),
    _Source(
        "prices",
        ("contract_table",),
        "cost, and the paid hours that no job held",
        "Import a table of prices (docs/cost.md).",
        is_steady=False,
        is_extra=True,
    ),
)


def run(location: str, job_id: str | None, *, as_json: bool) -> None:
    with open_store(location) as store:
        checkup = check_up(store, job_id)
    click.echo(
        orjson.dumps(checkup, option=orjson.OPT_INDENT_2) if as_json else render_checkup(checkup)
    )


def check_up(store: Store, job_id: str | None = None) -> dict[str, Any]:
    return {
        **check_sources(store, job_id),
        "rejections": health.recent_rejections(store).to_dicts(),
        "disk": _disk(store),
    }


def check_sources(store: Store, job_id: str | None = None) -> dict[str, Any]:
    streams, is_running = health.stream_ages(store), True
    if job_id is not None:
        streams, is_running = _streams_of(store, job_id, streams)
    found = {one.name: _check(one, streams, is_running) for one in SOURCES}
    unneeded = {one.name for one in SOURCES if one.is_extra}
    if found[_SDK]["streams"]:
        unneeded.add(_LOGS)
    listed = [one for name, one in found.items() if one["streams"] or name not in unneeded]
    return {"job_id": job_id, "sources": listed}


def _streams_of(store: Store, job_id: str, streams: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    jobs = store.select(JOBS, "WHERE job_id = %(job)s", job=job_id).to_dicts()
    if not jobs:
        raise FlopledgerError(f"the store has no job {job_id!r}; `report --all` lists them")
    hosts = store.frame(
        "SELECT arrayJoin(hosts) FROM attempts WHERE job_id = %(job)s", {"job": job_id}
    )
    held = {short_host(host) for (host,) in hosts.iter_rows()}
    on_its_hosts = pl.Series(
        [short_host(host or "") in held for host in streams["host"]], dtype=pl.Boolean
    )
    is_own = pl.col("path").is_in(jobs[0]["inputs"]) | (
        (pl.col("format") == "kernel_log") & on_its_hosts
    )
    return streams.filter(is_own), jobs[0]["state"] == "RUNNING"


def _check(source: _Source, streams: pl.DataFrame, is_running: bool) -> dict[str, Any]:
    own = streams.filter(pl.col("format").is_in(source.formats)) if len(streams) else streams
    found = {"name": source.name, "adds": source.adds, "how": source.how, "streams": len(own)}
    found |= {"status": "missing", "age_s": None, "hosts": 0, "stale_hosts": []}
    if own.is_empty():
        return found
    live = own.filter("is_live")
    found |= {"status": "imported", "age_s": (own if live.is_empty() else live)["age_s"].min()}
    if live.is_empty():
        return found
    hosts = live.group_by("host").agg(pl.col("age_s").min())
    stale = hosts.filter(pl.col("age_s") > STALE_AFTER_S)["host"].sort().to_list()
    found |= {"status": "arriving", "hosts": len(hosts.filter(pl.col("host") != ""))}
    if len(stale) == len(hosts):
        found["status"] = "stale" if source.is_steady and is_running else "quiet"
    elif source.name == "GPU metrics" and is_running:
        # Only these come from every host all the time; logs and traces stop with their jobs.
        found["stale_hosts"] = stale[:_MAX_NAMED_HOSTS]
    return found


def _disk(store: Store) -> dict[str, Any]:
    growth = health.daily_growth_bytes(store)
    retention_days = int(read_state(store).get(RETENTION_STATE, 0))
    kept_days = {
        table.name: min(retention_days or _YEAR_DAYS, _YEAR_DAYS) for table in EXPIRING_TABLES
    }
    in_a_year = sum(size * kept_days.get(name, _YEAR_DAYS) for name, size in growth.items())
    return {
        "retention_days": retention_days,
        "bytes_per_day": round(sum(growth.values())) if growth else None,
        "bytes_in_a_year": round(in_a_year) if growth else None,
    }
