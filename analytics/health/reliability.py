"""How often nodes fail and how long they stay down, by cluster and provider."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.health.history import KEY
from flopledger.analytics.health.intervals import median_interval, poisson_interval
from flopledger.core.errors import InputError
from flopledger.core.frames import ID, INT, TEXT, TIME, US_PER_HOUR, with_epoch_us
from flopledger.core.health import RELIABILITY
from flopledger.core.hosts import expand_hosts, short_host
from flopledger.core.results import HARDWARE_CAUSES, Party

_LISTINGS = ("scontrol", "sinfo", "slurm_json", "kubernetes")
_FLEET = ("cluster", "provider")
_NODE = ("cluster", "host")
# An outage that begins within this of a fault is that fault's.
_RESPONSE_US = US_PER_HOUR
_ONLY_FAILED = (
    "{:,} of the nodes are known only by their outages. Nodes that never failed may be missing, "
    "which overstates the rate: name them all in a node_up at the start."
)
_NO_NODES = "No input names the nodes, so there is no rate for a node."


def without_snapshots(
    events: pl.DataFrame, outages: pl.DataFrame, streams: Mapping[int, Stream]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A saved listing of nodes shows only the outages that were still open, so it gives no rate."""
    listings = [key for key, s in streams.items() if s.format in _LISTINGS and not s.is_live]
    if not listings or events.is_empty():
        return events, outages
    events = events.filter(~pl.col("stream").is_in(pl.Series(listings, dtype=ID).implode()))
    downs = (
        _marks(events).filter(event="node_down").select("host", start=pl.col("time_us").cast(TIME))
    )
    return events, outages.join(downs, on=["host", "start"], how="semi")


def reliability(
    history: pl.DataFrame,
    held: pl.DataFrame,
    events: pl.DataFrame,
    outages: pl.DataFrame,
    faults: Iterable[tuple[str, int]],
) -> pl.DataFrame:
    """`events` are NODE_EVENTS, and `faults` has the host and start of each critical one."""
    marks = _marks(events)
    extents = _extents(held)
    known = pl.concat(part.select(*_NODE) for part in (extents, marks)).unique()
    known = known.filter(pl.col("cluster") != "").filter(pl.len().over("host") == 1)

    def in_cluster(rows: pl.DataFrame) -> pl.DataFrame:
        """Events often name no cluster, where the attempts on the same host do."""
        named = pl.when(pl.col("cluster") != "").then("cluster")
        joined = rows.join(known.rename({"cluster": "only"}), on="host", how="left")
        return joined.with_columns(cluster=pl.coalesce(named, "only", pl.lit(""))).drop("only")

    downs = in_cluster(with_epoch_us(outages)).filter(~pl.col("is_planned"))
    nodes = _watched(in_cluster(extents), in_cluster(marks))
    struck = pl.DataFrame(list(faults), {"host": TEXT, "at_us": INT}, orient="row")
    broken = in_cluster(held.filter(failure="hardware"))
    failures = _failures(broken, downs, in_cluster(struck.with_columns(cluster=pl.lit(""))))
    repairs = downs.select(*_NODE, hours=(pl.col("end_us") - pl.col("start_us")) / US_PER_HOUR)
    attempts = _attempts(history, in_cluster(held.filter(pl.col("row").is_first_distinct())), nodes)
    fleets = pl.concat(part.select(*_FLEET) for part in (nodes, attempts)).unique().sort(_FLEET)
    rows = []
    for cluster, provider in fleets.iter_rows():
        own_nodes, own_attempts = (
            part.filter(cluster=cluster, provider=provider) for part in (nodes, attempts)
        )
        row = {"fleet": repr((cluster, provider)), "cluster": cluster or None}
        edges = pl.concat(p.select("start_us", "end_us") for p in (own_nodes, own_attempts))
        count = len(failures.join(own_nodes, on=_NODE, how="semi"))
        rows.append(
            row
            | {"provider": provider or None}
            | {"start": edges["start_us"].min(), "end": edges["end_us"].max()}
            | _rates(own_nodes, count)
            | _repairs(repairs.join(own_nodes, on=_NODE, how="semi")["hours"].drop_nulls())
            | _interruptions(own_attempts)
        )
    return RELIABILITY.from_rows(rows)


def _marks(events: pl.DataFrame) -> pl.DataFrame:
    expanded: dict[str, list[str]] = {}
    for hostlist in events["hosts"].unique():
        with suppress(InputError):
            expanded[hostlist] = [short_host(host) for host in expand_hosts(hostlist)]
    lists = pl.DataFrame(
        list(expanded.items()), {"hosts": TEXT, "host": pl.List(TEXT)}, orient="row"
    )
    return (
        with_epoch_us(events)
        .join(lists, on="hosts")
        .explode("host")
        .drop_nulls("host")
        .with_columns(pl.col(_FLEET).fill_null(""))
    )


def _extents(held: pl.DataFrame) -> pl.DataFrame:
    """Of each node's attempts with one provider, two rows: the first start and the last."""
    start_us = pl.col("start_us")
    nodes = held.group_by(*_NODE, "provider").agg(
        start_us.min(), pl.col("end_us").max(), last_us=start_us.max()
    )
    return pl.concat([nodes, nodes.with_columns(start_us="last_us")])


def _watched(held: pl.DataFrame, marks: pl.DataFrame) -> pl.DataFrame:
    """Each node, from its first evidence to its last.

    One that is first heard of as it goes down was there before, and one that the scheduler speaks
    of is there after. Those take their cluster's start and end.
    """
    seen = pl.concat(
        [
            held.select(*_NODE, "provider", "start_us", "end_us", event=pl.lit("attempt")),
            marks.select(*_NODE, "provider", start_us="time_us", end_us="time_us", event="event"),
        ]
    ).sort("start_us", "event", "provider")
    provider = pl.col("provider").filter(pl.col("provider") != "")
    nodes = seen.group_by(_NODE).agg(
        provider.last(),
        pl.col("start_us").min(),
        pl.col("end_us").max(),
        began_down=pl.col("event").first() == "node_down",
        has_events=(pl.col("event") != "attempt").any(),
        has_attempts=(pl.col("event") == "attempt").any(),
    )
    is_sole = pl.col("provider").drop_nulls().n_unique().over("cluster") == 1
    sole = pl.when(is_sole).then(pl.col("provider").max().over("cluster"))
    nodes = nodes.with_columns(provider=pl.coalesce("provider", sole, pl.lit("")))
    return nodes.with_columns(
        start_us=pl.when("began_down")
        .then(pl.col("start_us").min().over(_FLEET))
        .otherwise("start_us"),
        end_us=pl.when("has_events").then(pl.col("end_us").max().over(_FLEET)).otherwise("end_us"),
    )


def _failures(broken: pl.DataFrame, downs: pl.DataFrame, faults: pl.DataFrame) -> pl.DataFrame:
    """One row for each, whichever sources tell of it."""
    answered = faults.join(downs, on=_NODE).filter(
        pl.col("start_us") <= pl.col("at_us") + _RESPONSE_US,
        (pl.col("end_us") >= pl.col("at_us")).fill_null(True),
    )
    faults = faults.join(answered, on=[*_NODE, "at_us"], how="anti")
    # A GPU that is left broken goes on printing.
    faults = faults.sort("at_us").filter(
        (pl.col("at_us").diff().over(_NODE) > _RESPONSE_US).fill_null(True)
    )
    deaths = broken.filter(
        ~pl.col("is_echo"),
        pl.col("downs").is_null(),
        pl.col("fault_id").is_null(),
    ).unique("row", maintain_order=True)
    return pl.concat(part.select(*_NODE) for part in (downs, faults, deaths))


def _attempts(history: pl.DataFrame, firsts: pl.DataFrame, nodes: pl.DataFrame) -> pl.DataFrame:
    """An attempt that names no cluster or provider has those of its first node."""
    placed = firsts.unique(KEY, keep="first").select(*KEY, *_NODE, "failure")
    placed = placed.join(nodes.select(*_NODE, "provider"), on=_NODE)
    is_hardware = pl.col("cause").is_in(list(HARDWARE_CAUSES))
    attempts = history.select(*KEY, *_FLEET, "start_us", "end_us", "gpus", "cause", "charged_to")
    return attempts.join(placed, on=KEY, how="left", suffix="_node").with_columns(
        *(
            pl.when(pl.col(name) == "")
            .then(pl.col(f"{name}_node").fill_null(""))
            .otherwise(name)
            .alias(name)
            for name in _FLEET
        ),
        is_broken=pl.col("failure").eq_missing("hardware")
        | (is_hardware & pl.col("charged_to").ne_missing(Party.USER)),
    )


def _between(exposure: float, count: int, name: str) -> dict[str, float | None]:
    fewest, most = poisson_interval(count)
    figures = (
        exposure / count if count else None,
        exposure / most,
        exposure / fewest if count else None,
    )
    return (
        dict(zip((name, f"{name}_low", f"{name}_high"), figures, strict=True)) if exposure else {}
    )


def _rates(nodes: pl.DataFrame, count: int) -> dict[str, Any]:
    hours = float(((nodes["end_us"] - nodes["start_us"]) / US_PER_HOUR).sort().sum())
    only_failed = nodes.filter(pl.col("began_down") & ~pl.col("has_attempts"))
    notes = [_ONLY_FAILED.format(len(only_failed))] if len(only_failed) > len(nodes) / 2 else []
    row: dict[str, Any] = {"nodes": len(nodes), "node_days": hours / 24, "failures": count}
    if hours:
        for bound, failures in zip(
            ("", "_low", "_high"), (count, *poisson_interval(count)), strict=True
        ):
            row[f"failures_per_1000_node_days{bound}"] = 1000 * failures / row["node_days"]
    return row | _between(hours, count, "mtbf_h") | {"notes": notes if len(nodes) else [_NO_NODES]}


def _repairs(hours: pl.Series) -> dict[str, Any]:
    ordered = hours.sort()
    low, high = median_interval(ordered.to_list())
    return {
        "repairs": len(ordered),
        "mean_repair_h": ordered.mean(),
        "median_repair_h": ordered.median(),
        "median_repair_h_low": low,
        "median_repair_h_high": high,
    }


def _interruptions(attempts: pl.DataFrame) -> dict[str, Any]:
    """Only attempts of a known size count, above the line and below."""
    sized = attempts.drop_nulls("gpus")
    hours = float(
        ((sized["end_us"] - sized["start_us"]) / US_PER_HOUR * sized["gpus"]).sort().sum()
    )
    count = int(sized["is_broken"].sum())
    row = {"gpu_hours": hours if len(sized) else None, "interruptions": count}
    return row | _between(hours, count, "gpu_hours_per_interruption")
