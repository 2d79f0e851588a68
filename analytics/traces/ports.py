"""What a suspect's network ports counted. Counters support a verdict, and never start one."""

from collections.abc import Sequence

import polars as pl

from flopledger.core.hosts import short_host
from flopledger.core.port_counters import ACTIVE_STATE, CONGESTION, ERRORS, RATE, STATE

_MAX_SENTENCES = 4
_ABOVE_PEERS = 10
_GBIT_PER_BYTE = 8e-9
_PORT = ("host", "device", "port")
_COUNTER, _VALUE, _TIME = pl.col("counter"), pl.col("value"), pl.col("time_us")


def port_evidence(
    samples: pl.DataFrame, hosts: Sequence[str], start_us: int, end_us: int
) -> list[str]:
    """`samples` are those of all the job's hosts, since a port is judged beside its like."""
    is_suspect = pl.col("host").is_in([short_host(host) for host in hosts])
    counted = _counted(samples, start_us, end_us)
    # The same adapter of the other hosts is on the same rail, and does the same work.
    like = ("device", "port", "counter", "is_dated")
    usual = (
        counted.filter(~is_suspect)
        .group_by(like)
        .agg(usual_rise=pl.col("rise").median(), usual_level=pl.col("level").median())
    )
    own = counted.filter(is_suspect).join(usual, on=like, how="left").sort(*_PORT, "counter")
    rise, usual_rise = pl.col("rise"), pl.col("usual_rise")
    stands_out = (rise > _ABOVE_PEERS * usual_rise.fill_null(0)) & (
        _COUNTER.is_in(list(ERRORS)) | (_COUNTER.is_in(list(CONGESTION)) & usual_rise.is_not_null())
    )
    usual_level, level = pl.col("usual_level"), pl.col("level")
    is_slow = (_COUNTER == RATE) & (level < usual_level) & (level > 0)
    is_down = (_COUNTER == STATE) & (level < ACTIVE_STATE) & (usual_level == ACTIVE_STATE)
    sentences = [
        f"Port {_name(row)} runs at {row['level'] * _GBIT_PER_BYTE:,.0f} Gbit/s, and that port of "
        f"the other hosts at {row['usual_level'] * _GBIT_PER_BYTE:,.0f}."
        if row["counter"] == RATE
        else f"Port {_name(row)} was not active, unlike that port of the other hosts."
        for row in own.filter(is_slow | is_down).iter_rows(named=True)
    ]
    for rows in own.filter(stands_out).partition_by(*_PORT, "is_dated"):
        counts = ", ".join(
            f"{rise:,.0f} {(ERRORS | CONGESTION)[counter]}"
            for counter, rise in rows.select("counter", "rise").iter_rows()
        )
        row = rows.row(0, named=True)
        when = "meanwhile" if row["is_dated"] else "since its counters were reset, at unknown times"
        sentences.append(f"Port {_name(row)} counted {counts} {when}.")
    if not sentences and len(watched := own.filter("is_dated", rise.is_not_null())):
        named = ", ".join(watched["host"].unique().sort().head(_MAX_SENTENCES))
        sentences.append(f"The port counters of {named} show nothing unusual meanwhile.")
    return sentences[:_MAX_SENTENCES]


def _name(row: dict[str, object]) -> str:
    return f"{row['device']}/{row['port']} of {row['host']}"


def _counted(samples: pl.DataFrame, start_us: int, end_us: int) -> pl.DataFrame:
    """For each series, its lowest `level` and its `rise`. One that falls has been reset."""
    series = (*_PORT, "counter")
    dated = samples.filter(pl.col("page") == 0).sort("time_us")
    dated = dated.filter(
        _TIME.shift(-1).over(series).fill_null(end_us + 1) > start_us,
        _TIME.shift(1).over(series).fill_null(start_us - 1) < end_us,
    )
    step = pl.when(_VALUE.diff() < 0).then(_VALUE).otherwise(_VALUE.diff())
    during = dated.group_by(series).agg(
        level=_VALUE.min(), rise=pl.when(pl.len() > 1).then(step.sum()), is_dated=pl.lit(True)
    )
    ever = (
        samples.filter(pl.col("page") != 0)
        .join(during, on=series, how="anti")
        .group_by(series)
        .agg(level=_VALUE.min(), rise=_VALUE.max(), is_dated=pl.lit(False))
    )
    return pl.concat([during, ever])
