"""Throughput and MFU, from steps and the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from flopledger.analytics.mfu.peak import Peak
from flopledger.analytics.mfu.trainer_figures import Ours, TrainerFigures, trainer_figures
from flopledger.analytics.mfu.workload import Count, count_flops
from flopledger.analytics.settings import whole_setting
from flopledger.core.errors import ModelError
from flopledger.core.frames import US_PER_S
from flopledger.core.options import Options

TERA = 1e12


class Run(NamedTuple):
    """One attempt's judged steps, with a `tokens` column as full as the inputs allow."""

    steps: pl.DataFrame
    settings: Mapping[str, str]
    gpus: int | None


@dataclass
class Throughput:
    tokens_per_s: float | None = None
    model: str | None = None
    attention: str | None = None
    flops_rule: str | None = None
    flops_per_token: float | None = None
    tflops_per_gpu: float | None = None
    recompute: str | None = None
    hardware_tflops_per_gpu: float | None = None
    kept_flops: float | None = None
    notes: list[str] = field(default_factory=list)


def with_tokens(steps: pl.DataFrame, settings: Mapping[str, str], options: Options) -> pl.DataFrame:
    seq_len = options.seq_len or whole_setting(settings, "seq_len")
    batch = options.global_batch or whole_setting(settings, "global_batch")
    samples = pl.col("count") * pl.lit(batch, pl.Float64)
    if not options.global_batch:
        samples = pl.coalesce("samples", samples)
    # A table may give the tokens of its first step only.
    per_step = (pl.col("tokens") / pl.col("count")).forward_fill().backward_fill()
    return steps.with_columns(
        tokens=pl.coalesce(per_step * pl.col("count"), samples * pl.lit(seq_len, pl.Float64))
    )


def throughput(runs: Sequence[Run], options: Options) -> Throughput:
    """Ratios of sums over all steps run, kept or not."""
    result = Throughput()
    runs = [run._replace(steps=run.steps.filter(pl.col("run_us") > 0)) for run in runs]
    if not (runs := [run for run in runs if not run.steps.is_empty()]):
        return result
    if any(run.steps["tokens"].has_nulls() for run in runs):
        lacking = [
            f"--{name.replace('_', '-')}"
            for name in ("global_batch", "seq_len")
            if not (getattr(options, name) or whole_setting(runs[-1].settings, name))
        ]
        flags = " and ".join(lacking) or "--global-batch and --seq-len"
        result.notes.append(
            f"No input gives the tokens of a step, so there is no MFU: pass {flags}."
        )
        return result
    tokens = [float(run.steps["tokens"].sum()) for run in runs]
    seconds = [float(run.steps["run_us"].sum()) / US_PER_S for run in runs]
    result.tokens_per_s = sum(tokens) / sum(seconds)
    try:
        counts = [count_flops(run.settings, options) for run in runs]
    except ModelError as error:
        result.notes.append(f"There is no MFU, because {error}.")
        return result
    last = counts[-1]
    result.model, result.attention, result.flops_rule = last.source, last.attention, last.rule
    result.recompute = next((c.recompute for c in reversed(counts) if c.recompute), None)
    result.notes += [note for count in counts for note in count.notes]
    rates = [count.flops_per_token for count in counts]
    flops = sum(rate * count for rate, count in zip(rates, tokens, strict=True))
    result.flops_per_token = rates[0] if len(set(rates)) == 1 else flops / (sum(tokens) or 1)
    kept_tokens = (pl.col("tokens") * pl.col("kept") / pl.col("count")).sum()
    result.kept_flops = sum(
        rate * run.steps.select(kept_tokens).item() for rate, run in zip(rates, runs, strict=True)
    )
    if all(run.gpus for run in runs):
        gpu_seconds = sum((run.gpus or 0) * s for run, s in zip(runs, seconds, strict=True))
        result.tflops_per_gpu = flops / gpu_seconds / TERA
        if hardware_flops := _hardware_flops(counts, tokens):
            result.hardware_tflops_per_gpu = hardware_flops / gpu_seconds / TERA
    return result


def _hardware_flops(counts: Sequence[Count], tokens: Sequence[float]) -> float | None:
    """None unless some attempt recomputes, and all that do say how much."""
    recomputing = [count.hardware_flops_per_token for count in counts if count.recompute]
    if not recomputing or None in recomputing:
        return None
    rates = (count.hardware_flops_per_token or count.flops_per_token for count in counts)
    return sum(rate * run_tokens for rate, run_tokens in zip(rates, tokens, strict=True))


def printed_figures(runs: Sequence[Run], options: Options, peak: Peak) -> TrainerFigures:
    """Those of the longest attempt that printed any, set against our count of that attempt."""
    printing = [run for run in runs if {"printed_tflops", "printed_mfu"} & run.settings.keys()]
    if not printing:
        return TrainerFigures()
    run = max(printing, key=lambda run: len(run.steps))
    rates, ours = throughput([run], options), None
    step_s = pl.coalesce("reported_s", "step_s")
    at_step = (pl.col("tokens") / pl.col("count") / step_s).filter(step_s > 0)
    if rates.tflops_per_gpu and run.gpus and (median := run.steps.select(at_step.median()).item()):
        count = count_flops(run.settings, options)
        ours = Ours(count.workload, count.flops_per_token, median / run.gpus, rates.tflops_per_gpu)
    return trainer_figures(run.settings, ours, peak)
