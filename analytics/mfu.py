"""Throughput and MFU, from steps and the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from flopledger.analytics.flops import flops_per_token
from flopledger.analytics.setup import find_model, whole_setting
from flopledger.core.errors import ArchitectureError, ModelError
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
    flops_per_token: float | None = None
    tflops_per_gpu: float | None = None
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
        rates = [_flops_per_token(run, options, result) for run in runs]
    except ModelError as error:
        result.model = result.attention = None
        result.notes.append(f"There is no MFU, because {error}.")
        return result
    flops = sum(rate * count for rate, count in zip(rates, tokens, strict=True))
    result.flops_per_token = rates[0] if len(set(rates)) == 1 else flops / (sum(tokens) or 1)
    kept_tokens = (pl.col("tokens") * pl.col("kept") / pl.col("count")).sum()
    result.kept_flops = sum(
        rate * run.steps.select(kept_tokens).item() for rate, run in zip(rates, runs, strict=True)
    )
    if all(run.gpus for run in runs):
        gpu_seconds = sum((run.gpus or 0) * s for run, s in zip(runs, seconds, strict=True))
        result.tflops_per_gpu = flops / gpu_seconds / TERA
    return result


def _flops_per_token(run: Run, options: Options, result: Throughput) -> float:
    try:
        model = find_model(run.settings, options)
    except ArchitectureError:
        raise
    except ModelError as error:
        raise ModelError(f"{error}: pass --model with a preset or a config.json") from None
    result.model, result.attention = model.name, options.attention or "causal"
    seq_len = options.seq_len or whole_setting(run.settings, "seq_len")
    if not seq_len and result.attention != "none":
        raise ModelError("no input gives the sequence length: pass --seq-len")
    return flops_per_token(model, seq_len or 0, result.attention)
