"""Nodes that fail jobs more often than their exposure explains.

Failures are spread over the nodes in proportion to what each ran, among jobs of like size. A
node's count is then binomial, and its tail is corrected for all the nodes and tests. The most
suspect node's attempts are set aside before the next is sought, which clears its companions.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl

from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK, Finding
from flopledger.analytics.health.history import WINDOW_DAYS
from flopledger.core.frames import US_PER_DAY, US_PER_HOUR
from flopledger.core.places import Places
from flopledger.core.remedies import describe, take_out

FALSE_ALARM_RATE = 0.05
"""The most that a fleet with no lemon should be told of one, at any one look."""
_SURE = 0.001
_MIN_FAILURES = 3
_MIN_EXCESS = 1.5
# A node is told from a companion when the evidence favours it twentyfold.
_DISTINCT_LOG_ODDS = math.log(20)
_MAX_GROUP = 8
_BURST_US = 2 * US_PER_HOUR
_USED = ("row", "job_id", "start_us", "end_us", "gpus", "size", "lost_h", "is_echo")
_REPEATED = ("cluster", "host", "culprit", "user", "cause", "failure")
_BURN_IN = "Run `dcgmi diag -r 4` and nccl-tests on it; a lemon can pass both, so ask for a swap."


class _Test(NamedTuple):
    words: str
    counts: pl.Expr
    """Whether an attempt failed in this way."""
    stratum: pl.Expr
    """Attempts that share it are taken to fail alike."""
    exposure: pl.Expr = pl.col("hours")
    is_by_job: bool = False
    """Programs fail by the job and by their user, not by the hour."""


_IS_HARDWARE = pl.col("failure") == "hardware"
_SIZE_CLASS = pl.col("size").log(4).ceil()
_TESTS = (
    # The failure of a job on one node is always traced, and that of a larger one only sometimes.
    _Test(
        "hardware failures traced to it",
        _IS_HARDWARE & pl.col("culprit").is_not_null(),
        stratum=pl.col("size") > 1,
    ),
    _Test("hardware failures of jobs on it", _IS_HARDWARE, stratum=_SIZE_CLASS),
    _Test(
        "unexplained failures of jobs on it",
        pl.col("failure") == "unexplained",
        stratum=pl.struct(_SIZE_CLASS, "user").hash(),
        exposure=1 / pl.col("size"),
        is_by_job=True,
    ),
)


def find_lemons(held: pl.DataFrame, places: Places) -> dict[str, Finding]:
    """`held` is what `holdings` gives. The findings are under lasting ids."""
    from_us = pl.col("end_us").max().over("cluster") - WINDOW_DAYS * US_PER_DAY
    # There is a row for each host of each attempt, and codes take a quarter of the room of text.
    codes = pl.col(_REPEATED).cast(pl.Categorical(pl.Categories.random()))
    held = held.select(*_USED, codes).filter(pl.col("end_us") >= from_us)
    if _attempts_where(held, pl.col("failure").is_not_null()) < _MIN_FAILURES:
        return {}
    per_node = pl.col("gpus") / pl.col("size")
    share = (per_node / per_node.max().over("cluster", "host")).fill_null(1)
    held = held.with_columns(
        hours=pl.max_horizontal(pl.col("end_us") - pl.col("start_us"), 1) / US_PER_HOUR * share,
    )
    looks = held.select("cluster", "host").n_unique() * len(_TESTS)
    findings = {}
    for cluster in held["cluster"].unique():
        cleared = own = held.filter(cluster=cluster)
        for test in _TESTS:
            for suspects, trials in _suspects(cleared, test, looks):
                hosts = [suspect["host"] for suspect in suspects]
                theirs = own.filter(pl.col("host") == hosts[0])["row"]
                cleared = cleared.filter(~pl.col("row").is_in(theirs.implode()))
                if len(hosts) == 1 or (len(hosts) <= _MAX_GROUP and not test.is_by_job):
                    key = f"lemon_node {cluster} {' '.join(sorted(hosts))}"
                    findings[key] = _finding(suspects, trials, test, looks, places)
    return findings


def _attempts_where(held: pl.DataFrame, condition: pl.Expr) -> int:
    return int(held.select(pl.col("row").filter(condition).n_unique()).item())


def _suspects(
    held: pl.DataFrame, test: _Test, looks: int
) -> Iterator[tuple[list[dict[str, Any]], pl.DataFrame]]:
    """Each suspect with the companions that it cannot be told from, and its trials."""
    trials = _trials(held, test)
    while _attempts_where(trials, pl.col("has_failed")) >= _MIN_FAILURES:
        scores = _scores(trials, test).filter(pl.col("chance") * looks <= FALSE_ALARM_RATE)
        if scores.is_empty():
            return
        first = scores.sort("log_odds", "host", descending=[True, False]).row(0, named=True)
        own = trials.filter(pl.col("host") == first["host"])
        if not test.is_by_job or _is_more_than_one_user(own, trials):
            yield [first, *_companions(first, trials, test)], own
        trials = trials.filter(~pl.col("row").is_in(own["row"].implode()))


def _trials(held: pl.DataFrame, test: _Test) -> pl.DataFrame:
    has_failed = (test.counts & ~pl.col("is_echo")).fill_null(False)
    if test.is_by_job:
        # A user's broken sweep fails wherever it lands, and mostly lands on the node it just freed.
        is_tried = pl.col("cause").is_not_null() & ~_IS_HARDWARE.fill_null(False)
        owner = pl.coalesce(pl.col("user").cast(pl.String), "job_id").hash()
        burst = ("owner", pl.col("start_us") // _BURST_US, "host")
        repeats = (
            held.select("row", "size", "start_us", "host", owner=owner, is_tried=is_tried)
            .filter("is_tried")
            .sort("start_us", "row")
            .filter(pl.col("row").first().over(burst) != pl.col("row"))
        )
        whole_repeats = repeats.filter(pl.len().over("row") == pl.col("size"))["row"]
        held = held.filter(is_tried, ~pl.col("row").is_in(whole_repeats.implode()))
    is_shared = pl.col("culprit").is_null() | pl.lit(test.is_by_job)
    return held.with_columns(
        has_failed=has_failed,
        is_shared=is_shared,
        is_charged=has_failed & (is_shared | (pl.col("culprit") == pl.col("host"))),
        exposure=test.exposure,
        stratum=test.stratum,
    )


def _scores(trials: pl.DataFrame, test: _Test, *, all_hosts: bool = False) -> pl.DataFrame:
    from scipy.special import bdtrc  # it takes a while to load, and most reports have no failure

    def per_exposure(counted: pl.Expr) -> pl.Expr:
        return ((counted / pl.col("size")).sum() / pl.col("exposure").sum()).over("stratum")

    # A failure that is traced to no host counts against each host of its attempt.
    shared, located = (pl.col("has_failed") & (pl.col("is_shared") == s) for s in (True, False))
    rate = per_exposure(shared) * pl.col("size") + per_exposure(located)
    total = _attempts_where(trials, pl.col("has_failed"))
    seen, due = pl.col("seen").cast(pl.Float64), pl.col("due").clip(1e-12, total * (1 - 1e-12))
    spared = (total - seen) * ((total - seen) / (total - due)).log()
    scores = (
        trials.with_columns(due=rate * pl.col("exposure"))
        .group_by("host")
        .agg(pl.col("due").sum().round(9), seen=pl.col("is_charged").sum(), trials=pl.len())
        .filter(seen > due if all_hosts else (seen >= _MIN_FAILURES) & (seen >= _MIN_EXCESS * due))
        .with_columns(log_odds=(seen * (seen / due).log() + spared.fill_nan(0)).round(9))
    )
    # A job fails or it does not, so its node's count is bounded by its jobs, and varies less.
    draws = scores.select(pl.col("trials") if test.is_by_job else pl.repeat(total, pl.len()))
    count = draws.to_series().cast(pl.Int64)
    shares = (scores["due"] / count).clip(0, 1)
    chance = bdtrc(scores["seen"].to_numpy() - 1, count.to_numpy(), shares.to_numpy())
    return scores.with_columns(chance=pl.Series(chance, dtype=pl.Float64), total=total)


def _companions(first: dict[str, Any], trials: pl.DataFrame, test: _Test) -> list[dict[str, Any]]:
    charged = trials.filter("is_charged")
    own = charged.filter(pl.col("host") == first["host"])["row"]
    beside = charged.filter(pl.col("row").is_in(own.implode()))["host"].value_counts()
    usual = beside.filter(pl.col("count") > len(own) / 2, pl.col("host") != first["host"])
    if usual.is_empty():
        return []
    rivals = _scores(trials, test, all_hosts=True).join(usual, on="host", how="semi")
    is_close = pl.col("log_odds") > first["log_odds"] - _DISTINCT_LOG_ODDS
    return rivals.filter(is_close).sort("log_odds", "host", descending=[True, False]).to_dicts()


def _is_more_than_one_user(own: pl.DataFrame, trials: pl.DataFrame) -> bool:
    failed = own.filter("is_charged")
    if failed["job_id"].n_unique() < _MIN_FAILURES:
        return False
    by_user = failed["user"].value_counts(sort=True)["count"]
    return trials["user"].n_unique() == 1 or by_user[1:].sum() >= 2


def _finding(
    suspects: list[dict[str, Any]], trials: pl.DataFrame, test: _Test, looks: int, places: Places
) -> Finding:
    first, failed = suspects[0], trials.filter("is_charged")
    last_us = int(failed.select(pl.col("end_us").max()).item())
    located = [places.locate(suspect["host"], last_us) for suspect in suspects]
    chance = first["chance"] * looks
    counts = f"{first['seen']:,} {test.words}, where {first['due']:,.2g} would be expected"
    since = trials.filter(pl.col("start_us") >= last_us)
    evidence = [
        f"In the last {WINDOW_DAYS} days it ran {len(trials):,} attempts for "
        f"{trials['hours'].sum():,.0f} hours; the failures hit {failed['job_id'].n_unique():,} "
        f"jobs, and the cluster had {first['total']:,} such.",
        f"Chance would make some node look this bad with a probability of at most {chance:.2g}.",
        f"Attempts that it has begun since the last failure: {len(since):,}.",
    ]
    finding = Finding(
        kind="lemon_node",
        summary=f"{describe(located[0])} fails jobs too often: {counts}.",
        action=f"{_BURN_IN} {take_out(located, 'lemon node')}",
        confidence=DIRECT if chance <= _SURE and not test.is_by_job else INDIRECT,
        hosts=[place.host for place in located],
        start_us=int(failed.select(pl.col("end_us").min()).item()),
        end_us=last_us,
        cost_gpu_hours=float(failed["lost_h"].sum()) if failed["lost_h"].count() else None,
        evidence=evidence,
    )
    if len(suspects) > 1:
        names = ", ".join(finding.hosts)
        finding.summary = f"One of {names} fails jobs too often, but they fail together: {counts}."
        finding.action = "Test each by itself, or place them in different jobs, to tell which."
        finding.hosts, finding.confidence = [], WEAK
    return finding
