"""`doctor`: which sources are arriving, which are not, and what each would add."""

from dataclasses import dataclass
from typing import Any

import click
import polars as pl

from flopledger.app.printing import print_json
from flopledger.core.errors import FlopledgerError
from flopledger.core.facts import LIVE_TRAINER
from flopledger.core.sdk import SDK_FORMAT
from flopledger.dashboards.text.checkup import render_checkup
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


_SDK, _LOGS, _GPU_METRICS = "trainer SDK", "trainer logs", "GPU metrics"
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
        _GPU_METRICS,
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
    if as_json:
        print_json(checkup)
    else:
        click.echo(render_checkup(checkup))


def check_up(store: Store, job_id: str | None = None) -> dict[str, Any]:
    return {
        **check_sources(store, job_id),
        "rejections": health.recent_rejections(store).to_dicts(),
        "disk": _disk(store),
    }


def check_sources(store: Store, job_id: str | None = None) -> dict[str, Any]:
    is_running = job_id is None or _is_running(store, job_id)
    streams = health.stream_ages(store, job_id)
    found = {one.name: _check(one, streams, is_running) for one in SOURCES}
    unneeded = {one.name for one in SOURCES if one.is_extra}
    if found[_SDK]["streams"]:
        unneeded.add(_LOGS)
    listed = [one for name, one in found.items() if one["streams"] or name not in unneeded]
    return {"job_id": job_id, "sources": listed}


def _is_running(store: Store, job_id: str) -> bool:
    states = store.frame("SELECT state FROM jobs WHERE job_id = %(job)s", {"job": job_id})
    if states.is_empty():
        raise FlopledgerError(f"the store has no job {job_id!r}; `report --all` lists them")
    return bool(states.item() == "RUNNING")


def _check(source: _Source, streams: pl.DataFrame, is_running: bool) -> dict[str, Any]:
    own = streams.filter(pl.col("format").is_in(source.formats)) if len(streams) else streams
    found: dict[str, Any] = {"name": source.name, "adds": source.adds, "how": source.how}
    found["streams"] = own["streams"].sum() if len(own) else 0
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
    elif source.name == _GPU_METRICS and is_running:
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
