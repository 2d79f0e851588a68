"""From the GPUs' samples to the few signals that bear on health, a window at a time.

A window's signals depend on that window and the CONTEXT_US before it, and on nothing else. So a
new sample calls for redoing only the windows near it, whatever the order of arrival.
"""

import polars as pl

from flopledger.core.frames import INT, TEXT, US_PER_S
from flopledger.core.health import GPU_SIGNALS, WATCHED_FIELDS, WINDOW_US

CONTEXT_US = 8 * WINDOW_US
THERMAL, POWER_BRAKE, LOW_POWER_CAP = "thermal", "power_brake", "low_power_cap"
SILENT, HEARD = "silent", "heard"

# The parts of one scrape can be stamped apart, so a series is new only after a whole scrape.
_WHOLE_SCRAPE_US = 10 * US_PER_S
_THROTTLED_SHARE = 0.25
_VIOLATION_SHARE = 0.1
_BUSY = 0.5
_HOT_C = 83  # where the A100 and the H100 begin to lower their clocks, give or take
_HOTTER_C = 8
_BEHIND_PEERS = 0.85
_PEERS = ("host", "stream", "window_us")


def signals_from(windows: pl.DataFrame, hosts: pl.DataFrame, from_us: int) -> pl.DataFrame:
    """Those of `window_signals` from that window on.

    Where the window before it shows all that the context does of a host's GPUs, the rest of the
    context changes nothing, and is left out.
    """
    window_us, before_us = pl.col("window_us"), from_us - WINDOW_US
    if windows.select(window_us.min()).item() < before_us:
        shown = [
            pl.col("answers") > 0,
            *(pl.col(f"{f}_values").list.len() > 0 for f in WATCHED_FIELDS),
        ]
        last_us = {f"last {at}": pl.when(one).then(window_us) for at, one in enumerate(shown)}
        lacking = (
            windows.lazy()
            .filter(window_us <= before_us)
            .select("gpu", "window_us", **last_us)
            .group_by("gpu")
            .max()
            .filter(pl.any_horizontal(pl.exclude("gpu") < before_us))
            .collect()
        )
        if len(lacking):
            places = windows.select("gpu").unique().join(hosts, on="gpu", how="left")
            named = lacking.join(places, on="gpu")
            lacking = places.join(named, on="host", how="semi", nulls_equal=True)
        is_needed = (window_us >= before_us) | pl.col("gpu").is_in(lacking["gpu"].implode())
        windows = windows.filter(is_needed)
    return window_signals(windows, hosts).filter(pl.col("time").cast(INT) >= from_us)


def window_signals(windows: pl.DataFrame, hosts: pl.DataFrame) -> pl.DataFrame:
    """`windows` has a row for each GPU and window; `hosts` has each GPU's short `host`, if any."""
    windows = windows.join(hosts, on="gpu", how="left").sort("gpu", "window_us")
    is_near = pl.col("window_us").diff().over("gpu") <= CONTEXT_US
    windows = windows.with_columns(
        pl.when(is_near).then(pl.col(name).shift().over("gpu")).alias(f"earlier_{name}")
        for name in ("last_us", "stream", "thermal_violation_s")
    ).with_columns(node=pl.coalesce("host", "gpu"))
    parts = [
        *(_changes(windows, field) for field in WATCHED_FIELDS),
        *_throttling(windows),
        *_silences(windows),
    ]
    return pl.concat(GPU_SIGNALS.conform(part) for part in parts).with_columns(
        pl.col("detail").fill_null("")
    )


def _changes(windows: pl.DataFrame, field: str) -> pl.DataFrame:
    """Each new value. `since` is null when the GPU was not being watched just before."""
    seen = windows.filter(pl.col(f"{field}_values").list.len() > 0).select(
        *("node", "gpu", "stream", "window_us", "first_us", "earlier_last_us", "earlier_stream"),
        value=f"{field}_values",
        time=f"{field}_times_us",
    )
    seen = seen.explode("value", "time").sort("gpu", "time", "value")
    has_earlier = (pl.col("gpu") == pl.col("gpu").shift()) & (
        pl.col("window_us").diff() <= CONTEXT_US
    )
    # Newer exporters have no Xid series until the first error.
    watched_us = pl.coalesce(
        pl.when(pl.col("first_us") <= pl.col("time") - _WHOLE_SCRAPE_US).then("first_us"),
        pl.when(pl.col("earlier_stream") == pl.col("stream")).then("earlier_last_us"),
    )
    since = pl.when(has_earlier).then(pl.col("time").shift())
    return seen.with_columns(
        name=pl.lit(field),
        since=since.otherwise(watched_us) if field.endswith("xid") else since,
        is_repeat=(has_earlier & (pl.col("value") == pl.col("value").shift())).fill_null(False),
    ).filter(~pl.col("is_repeat"))


def _throttling(windows: pl.DataFrame) -> list[pl.DataFrame]:
    """The power cap alone is how a busy GPU runs. It counts only when it is below its peers'."""
    is_busy = pl.col("util") >= _BUSY
    is_capped = is_busy & (pl.col("capped") >= pl.col("samples") / 2)

    def of_peers(name: str, among: pl.Expr) -> pl.Expr:
        like = pl.when(among).then(pl.col(name))
        return pl.when(like.count().over(_PEERS) >= 3).then(like.median().over(_PEERS))

    windows = windows.with_columns(
        peers_mhz=of_peers("sm_clock_mhz", is_busy),
        peers_c=of_peers("gpu_temp_c", is_busy),
        peers_w=of_peers("power_w", is_capped),
    )
    is_behind = is_busy & (pl.col("sm_clock_mhz") < _BEHIND_PEERS * pl.col("peers_mhz"))
    violated_s = pl.col("thermal_violation_s") - pl.col("earlier_thermal_violation_s")
    elapsed_s = (pl.col("last_us") - pl.col("earlier_last_us")) / US_PER_S
    # The exporter's default fields have neither the reasons nor the counter.
    looks_hot = pl.col("gpu_temp_c") >= pl.max_horizontal(pl.col("peers_c") + _HOTTER_C, _HOT_C)
    # One throttled sample among several is a blip.
    enough = pl.max_horizontal(_THROTTLED_SHARE * pl.col("samples"), pl.col("samples").clip(1, 2))
    conditions = {
        THERMAL: (pl.col("hot") >= enough)
        | (violated_s >= _VIOLATION_SHARE * elapsed_s)
        | (is_behind & looks_hot),
        POWER_BRAKE: pl.col("braked") >= enough,
        LOW_POWER_CAP: is_capped
        & is_behind
        & ~looks_hot.fill_null(False)
        & (pl.col("hot") == 0)
        & (pl.col("power_w") < _BEHIND_PEERS * pl.col("peers_w")),
    }

    def reading(name: str, unit: str, peers: str) -> pl.Expr:
        own, others = (pl.col(column).round().cast(INT).cast(TEXT) for column in (name, peers))
        return own + f" {unit}" + (" (peers " + others + ")").fill_null("")

    readings = (
        reading("sm_clock_mhz", "MHz", "peers_mhz"),
        reading("gpu_temp_c", "°C", "peers_c"),
        reading("power_w", "W", "peers_w"),
    )
    return [
        windows.filter(condition).with_columns(
            name=pl.lit(name),
            time="last_us",
            since="first_us",
            value="samples",
            detail=pl.concat_str(readings, separator=", ", ignore_nulls=True),
        )
        for name, condition in conditions.items()
    ]


def _silences(windows: pl.DataFrame) -> list[pl.DataFrame]:
    """Windows in which a GPU's peers were sampled and it was not, and its coming back."""
    answered = windows.filter(pl.col("answers") > 0, pl.col("window_us") > 0).with_columns(
        pl.col("host").fill_null(""),
        before_us=pl.col("window_us").shift().over("gpu"),
        next_us=pl.col("window_us").shift(-1).over("gpu"),
    )
    scrapes = answered.group_by(_PEERS).agg(
        peers=pl.len(), value=pl.col("answers").max(), time=pl.col("last_answer_us").max()
    )
    until_us = pl.min_horizontal("next_us", pl.col("window_us") + CONTEXT_US + WINDOW_US)
    missed = (
        answered.filter(until_us > pl.col("window_us") + WINDOW_US)
        .select(
            *("node", "gpu", "host", "stream", "next_us"),
            since="last_answer_us",
            window_us=pl.int_ranges(pl.col("window_us") + WINDOW_US, until_us, WINDOW_US),
        )
        .explode("window_us")
        .join(scrapes, on=_PEERS)
        # When many go at once, an export was filtered by job, or the exporter is at fault.
        .filter(pl.len().over(_PEERS) <= pl.max_horizontal(pl.col("peers") // 3, 1))
    )
    is_back = (pl.col("window_us") - pl.col("before_us") > CONTEXT_US).fill_null(True)
    resumed = answered.join(missed.select("gpu", window_us="next_us"), ["gpu", "window_us"], "semi")
    heard = pl.concat([answered.filter(is_back), resumed]).unique(["gpu", "window_us"])
    return [
        missed.with_columns(name=pl.lit(SILENT), detail=pl.col("peers").cast(TEXT)),
        heard.with_columns(name=pl.lit(HEARD), time="first_us", value=0),
    ]
