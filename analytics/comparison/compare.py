"""Set each side against the first, and say what makes them unlike."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from flopledger.analytics.comparison.noise import difference, typical
from flopledger.analytics.comparison.sides import SETUP, Row, Side

_WORDS = {
    "model": "model",
    "flops_per_token": "model or sequence length (FLOPs a token)",
    "precision": "precision",
    "gpu_model": "GPU model",
    "gpus": "scale (GPUs)",
    "tokens_per_step": "batch (tokens a step)",
}


def compare(sides: Sequence[Side], threshold: float | None) -> Row:
    """`threshold` is the slowdown that counts as a regression: 0.05 for 5%."""
    baseline = sides[0]
    relative = dict.fromkeys(("change", "scaling_efficiency", "scaling_from"))
    rows = [side.figures() | relative for side in sides]
    for row, side in zip(rows[1:], sides[1:], strict=True):
        row["change"] = _change(baseline, side, threshold)
    warnings = [*_unlike(sides), *_unknowns(sides, rows)]
    warnings += _add_scaling(sides, rows)
    verdicts = [row["change"] and row["change"]["is_regression"] for row in rows[1:]]
    is_judged = threshold is not None and bool(verdicts) and None not in verdicts
    return {
        "baseline": baseline.name,
        "sets": rows,
        "threshold": threshold,
        "is_regression": any(verdicts) if is_judged or any(verdicts) else None,
        "warnings": warnings,
    }


def _change(baseline: Side, side: Side, threshold: float | None) -> Row | None:
    if not (baseline.step_s and side.step_s):
        return None
    # A step of twice the batch in twice the time is no slowdown.
    by_token = bool(baseline.s_per_token and side.s_per_token)
    runs = [one.s_per_token if by_token else one.step_s for one in (baseline, side)]
    median = difference(runs[0], runs[1], statistics.median)
    mean = difference(runs[0], runs[1], statistics.fmean)
    # The median shrugs off one outlier, but is also blind to a slow step in every few.
    margin = (mean.noise or 0) + (median.noise or 0)
    use_mean = mean.is_within_noise is False and abs(mean.change - median.change) > margin
    found = mean if use_mean else median
    verdict = "slower" if found.change > 0 else "faster"
    if found.is_within_noise is not False:
        verdict = "within_noise" if found.is_within_noise else "cannot_tell"
    return {
        "verdict": verdict,
        "measure": "time_per_token" if by_token else "step_time",
        "average": "mean" if use_mean else "median",
        "ratio": found.change,
        "noise": found.noise,
        "noise_from": "runs" if min(map(len, runs)) > 1 else "steps",
        "is_regression": None
        if threshold is None
        else found.change > threshold and not found.is_within_noise,
    }


def _unlike(sides: Sequence[Side]) -> Iterator[str]:
    values = {what: sorted({v for side in sides for v in side.stated(what)}) for what in SETUP}
    differing = [what for what in SETUP if len(values[what]) > 1]
    # `model` says where the shape came from, so two names can be one model, and one name two.
    if "model" in differing and "flops_per_token" in differing:
        differing.remove("flops_per_token")
    elif "model" in differing and all(side.stated("flops_per_token") for side in sides):
        differing.remove("model")
    for what in differing:
        each = "; ".join(f"{v:,}" if isinstance(v, int) else v for v in values[what])
        yield f"The runs differ in {_WORDS[what]}: {each}."
    for side in sides:
        if any(len(side.stated(what)) > 1 for what in differing):
            yield f"{side.name} mixes unlike runs, so its averages describe none of them."


def _unknowns(sides: Sequence[Side], rows: Sequence[Row]) -> Iterator[str]:
    def named(chosen: Iterable[Side]) -> str:
        names = [side.name for side in dict.fromkeys(chosen)]
        return "every run" if len(names) == len(sides) > 1 else ", ".join(names)

    jobs = [(side, job) for side in sides for job in side.jobs]
    if names := named(side for side in sides if not side.step_s):
        yield f"Speed cannot be compared: in {names}, no step after warm-up has a time."
    if names := named(side for side in sides if side.step_s and not side.s_per_token):
        yield (
            f"The tokens of a step are unknown in {names}, so step times are compared as if "
            "the batches were equal: pass --global-batch and --seq-len."
        )
    if names := named(s for s, job in jobs if job["precision_assumed"]):
        yield f"The precision of {names} is assumed, and so is its MFU: pass --precision."
    if names := named(s for s, job in jobs if (job["mfu"] or 0) > 1):
        yield f"The MFU of {names} is over 100%: the precision, GPU or model is wrong."
    if names := named(s for s, row in zip(sides, rows, strict=True) if row["mfu"] is None):
        yield f"The MFU of {names} is unknown; `flopledger report` says why."
    for row in rows:
        if row["mlperf"] and row["mlperf"]["note"]:
            yield f"{row['name']}: {row['mlperf']['note']}"


def _add_scaling(sides: Sequence[Side], rows: Sequence[Row]) -> list[str]:
    """Tokens a second on each GPU at the median step, against the smallest size of that work."""
    families: dict[object, list[tuple[Side, Row]]] = defaultdict(list)
    for side, row in zip(sides, rows, strict=True):
        if side.only("gpus") and side.s_per_token:
            model = side.stated("flops_per_token") or side.stated("model")
            work = (model, side.stated("precision"), side.stated("gpu_model"))
            families[tuple(map(tuple, work))].append((side, row))
    for family in families.values():
        smallest = min((side for side, _ in family), key=lambda side: side.only("gpus"))
        if any(side.only("gpus") != smallest.only("gpus") for side, _ in family):
            for side, row in family:
                row["scaling_efficiency"] = _gpu_s_per_token(smallest) / _gpu_s_per_token(side)
                row["scaling_from"] = smallest.name
    sizes = {side.only("gpus") for side in sides} - {None}
    if len(sizes) < 2 or any(row["scaling_efficiency"] for row in rows):
        return []
    return [
        "There is no scaling efficiency: it needs the tokens of a step, and the same model, "
        "precision and GPU at two sizes."
    ]


def _gpu_s_per_token(side: Side) -> float:
    return float(side.only("gpus") * typical(side.s_per_token, statistics.median))
