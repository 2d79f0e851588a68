"""The Parquet traces of ByteDance's StragglerAnalysis, and the `meta` file beside each."""

import io
import re
from pathlib import Path

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.frames import INT, REAL, TEXT, US_PER_S, Frames
from flopledger.core.pipeline_ops import PIPELINE_OPS
from flopledger.ingest.parsing.side_files import settings_frames
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_COUNTS = {"step": "step", "rank": "rank", "seq": "seq_id", "stage": "stage", "replica": "dp_rank"}
_TIMES = {"start_us": "start_ts", "duration_us": "duration"}
_SIZE = re.compile(r"""(?m)^["']?(dp|dsp|pp|tp|vpp|world)_size["']?\s*:\s*(\d{1,9})\s*(?:#.*)?$""")
_MAX_S = 10**6
_MAX_META_FILES = 64


def _is_parquet(source: Source) -> bool:
    return source.head.startswith(b"PAR1")


def _read_trace(reading: Reading) -> Frames:
    table = _parquet(reading.source.read_bytes())
    needed = [*_COUNTS.values(), *_TIMES.values(), "optype"]
    if absent := [name for name in needed if name not in table.columns]:
        raise InputError(
            f"a Parquet file with no column {', '.join(absent)}; only ByteDance's straggler "
            "traces are read in this format"
        )

    def microseconds(name: str) -> pl.Expr:
        seconds = pl.col(name).cast(REAL, strict=False)
        return pl.when(seconds.abs() < _MAX_S).then((seconds * US_PER_S).round()).cast(INT)

    try:
        rows = table.select(
            **{ours: pl.col(theirs).cast(INT, strict=False) for ours, theirs in _COUNTS.items()},
            **{ours: microseconds(theirs) for ours, theirs in _TIMES.items()},
            op=pl.col("optype").cast(TEXT),
            chunk=pl.col("gmc").cast(INT, strict=False) if "gmc" in table.columns else -1,
        )
    except pl.exceptions.PolarsError as error:
        raise InputError(f"a column has the wrong type: {str(error).splitlines()[0]}") from None
    is_sound = pl.all_horizontal(
        pl.col(*_COUNTS, "duration_us") >= 0, pl.col("op", "start_us").is_not_null()
    ).fill_null(False)
    for at in rows.select(pl.arg_where(~is_sound)).to_series():
        reading.skip(at + 1, "a value is missing, negative or impossible", "row")
    rows = rows.filter(is_sound)
    reading.records = len(rows)
    reading.require_records("operations")
    workers = rows.select("rank", "stage", "replica").unique()
    if min(workers["rank"].n_unique(), workers.n_unique(["stage", "replica"])) < len(workers):
        raise InputError("ranks and pairs of stage and dp_rank do not match one to one")
    world_size = _world_size(reading, workers)
    chunk = pl.when(pl.col("chunk") >= 0).then("chunk")
    return {PIPELINE_OPS: rows.with_columns(chunk, world_size=pl.lit(world_size, INT))}


def _parquet(data: bytes) -> pl.DataFrame:
    try:
        return pl.read_parquet(io.BytesIO(data))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = next(iter(str(error).splitlines()), "")
        raise InputError(f"the Parquet data is damaged or cut short: {reason}") from None


def _world_size(reading: Reading, workers: pl.DataFrame) -> int:
    stages, replicas, last = workers.select(pl.col("stage", "replica", "rank").max()).row(0)
    for path in _meta_files(Path(reading.source.name)):
        sizes = _sizes(Source(path))
        if sizes["pp"] > stages and sizes["dp"] > replicas and sizes["world"] > last:
            return sizes["world"]
        reading.warn(f"{path.name} describes a smaller job than this trace, and was not used")
    # One rank of each tensor group is traced, so their numbers are a group's size apart.
    apart = workers["rank"].sort().diff().drop_nulls().to_list()
    if (stride := min(apart, default=1)) > 1:
        reading.warn(f"with no meta file, each traced rank is taken to stand for {stride} GPUs")
    return int(last + stride)


def _sizes(source: Source) -> dict[str, int]:
    return {name: int(size) for name, size in _SIZE.findall(source.head_text)}


def _is_meta(source: Source) -> bool:
    return len(source.head) < 4096 and {"dp", "pp", "tp", "world"} <= _sizes(source).keys()


def _meta_files(trace: Path) -> list[Path]:
    """meta-AR.yaml for trace-AR.parquet, or else the folder's only one."""
    found = []
    for path in sorted(trace.parent.glob("*meta*.y*ml*"))[:_MAX_META_FILES]:
        try:
            found += [path] if path.is_file() and _is_meta(Source(path)) else []
        except InputError:
            continue
    name = trace.name.partition(".")[0].replace("trace", "meta")
    twins = [path for path in found if path.name.partition(".")[0] == name]
    is_alone = len(found) == 1 == len(list(trace.parent.glob("*.parquet*")))
    return twins or (found if is_alone else [])


def _read_meta(reading: Reading) -> Frames:
    sizes = _sizes(reading.source)
    parts = sizes["dp"] * sizes["pp"] * sizes["tp"] * sizes.get("dsp", 1)
    if parts != sizes["world"]:
        reading.warn(f"its sizes multiply to {parts:,}, not to its world_size {sizes['world']:,}")
    return settings_frames(reading, {f"traced_{name}_size": size for name, size in sizes.items()})


FORMAT = Format("bytedance_trace", _is_parquet, _read_trace, companions=_meta_files)
META_FORMAT = Format("bytedance_meta", _is_meta, _read_meta, is_side_file=True)
