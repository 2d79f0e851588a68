"""`compare` as text: the verdicts first, then a column for each set."""

from collections.abc import Callable, Iterator
from typing import Any

from flopledger.dashboards.blocks import Row
from flopledger.dashboards.wording import field, number, percent, printable, table

_MEASURES = {"time_per_token": "time a token", "step_time": "step time"}


def _whole(value: float) -> str:
    return f"{value:,.0f}"


def _seconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 1e3 else f"{value:#.4g}"


def _hundredths(value: float) -> str:
    return f"{value:,.2f}"


_Lines = tuple[tuple[str, str, Callable[[Any], str]], ...]
_LINES: _Lines = (
    ("Runs", "runs", _whole),
    ("Model", "model", str),
    ("GPUs", "gpus", _whole),
    ("GPU", "gpu_model", str),
    ("Precision", "precision", str),
    ("Tokens a step", "tokens_per_step", _whole),
    ("Steps after warm-up", "steps", _whole),
    ("Step time, median s", "median_step_s", _seconds),
    ("  10th percentile", "p10_step_s", _seconds),
    ("  90th percentile", "p90_step_s", _seconds),
    ("Tokens/s", "tokens_per_s", _whole),
    ("TFLOP/s a GPU", "tflops_per_gpu", number),
    ("MFU", "mfu", percent),
    ("Goodput", "goodput", percent),
    ("Scaling efficiency", "scaling_efficiency", percent),
    ("GPU-hours a billion tokens", "gpu_hours_per_billion_tokens", number),
    ("Cost a billion tokens", "cost_per_billion_tokens", _hundredths),
    ("  with all losses", "billed_cost_per_billion_tokens", _hundredths),
)
_MLPERF_LINES: _Lines = (
    ("MLPerf score, min", "score_min", _hundredths),
    ("  olympic mean, min", "olympic_mean_min", _hundredths),
    ("  scaling factor", "scaling_factor", "{:.4f}".format),
    ("Mean time to train, min", "mean_time_to_train_min", _hundredths),
    ("Billed for a run, min", "billed_min", _hundredths),
    ("Billed for all, GPU-hours", "billed_gpu_hours", number),
)


def render_comparison(comparison: Row, *, width: int) -> str:
    sets = comparison["sets"]
    tags = [chr(ord("A") + n) if len(sets) <= 26 else str(n + 1) for n in range(len(sets))]
    lines = []
    for tag, one in zip(tags, sets, strict=True):
        verdict = "the baseline" if one is sets[0] else change_in_words(one["change"])
        lines += field(tag, f"{one['name']}: {verdict}.", width)
    lines += ["", *table(("", *tags), figure_rows(sets), 1)]
    if comparison["warnings"]:
        lines.append("")
    for at, warning in enumerate(comparison["warnings"]):
        lines += field("" if at else "Warnings", warning, width)
    return "\n".join(printable(line).rstrip() for line in lines)


def figure_rows(sets: list[Row]) -> list[list[str]]:
    """A label, and then a cell for each set."""
    return [*_rows(_LINES, sets), *_rows(_MLPERF_LINES, [one["mlperf"] or {} for one in sets])]


def change_in_words(change: Row | None) -> str:
    if change is None:
        return "cannot tell, for want of timed steps"
    size = f"{change['average']} {_MEASURES[change['measure']]} {change['ratio']:+.1%}"
    if change["noise"] is None:
        text = f"too few steps to know the noise; {size}"
    else:
        word = "within the noise" if change["verdict"] == "within_noise" else change["verdict"]
        text = f"{word}; {size}, noise ±{change['noise']:.1%} between {change['noise_from']}"
    return f"REGRESSION, {text}" if change["is_regression"] else text


def _rows(lines: _Lines, sets: list[Row]) -> Iterator[list[str]]:
    for label, key, show in lines:
        cells = ["-" if one.get(key) is None else show(one[key]) for one in sets]
        if key == "mfu":
            marks = ("about " * (one["mfu_source"] == "counters") for one in sets)
            cells = [mark + cell for mark, cell in zip(marks, cells, strict=True)]
        if key in ("mfu", "median_step_s") or set(cells) != {"-"}:
            yield [label, *cells]
