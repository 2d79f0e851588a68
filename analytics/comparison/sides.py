"""One side of a comparison: a run or a set of runs, and its figures without warm-up."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import polars as pl

from flopledger.analytics.comparison.mlperf import score
from flopledger.analytics.comparison.noise import MIN_STEPS, Runs, typical
from flopledger.core.frames import S_PER_HOUR
from flopledger.core.gpus import find_gpu

Row = dict[str, Any]
BILLION = 1e9


class Side:
    def __init__(self, name: str, jobs: pl.DataFrame, steps: pl.DataFrame) -> None:
        """`jobs` and `steps` are rows of the results of those names."""
        self.name = name
        self.jobs = jobs.sort("job_id").to_dicts()
        self._steps = steps.filter(pl.col("job_id").is_in(jobs["job_id"].to_list())).sort(
            "job_id", "attempt", "step"
        )

    @cached_property
    def _steady(self) -> pl.DataFrame:
        # Where a log has no times to judge the pace by, the first step is taken for warm-up.
        is_later = pl.int_range(pl.len()).over("job_id", "attempt") > 0
        is_steady = (pl.col("pace") == "normal").fill_null(is_later)
        return self._steps.filter(is_steady, pl.col("step_s") > 0).with_columns(
            s_per_token=pl.col("step_s") * pl.col("steps") / pl.col("tokens")
        )

    def _by_launch(self, column: str) -> Runs:
        launches = self._steady.group_by("job_id", "attempt", maintain_order=True).agg(column)
        every: list[list[float]] = launches[column].to_list()
        # A launch that died within a few steps says nothing of the pace.
        return [launch for launch in every if len(launch) >= MIN_STEPS] or every

    @cached_property
    def step_s(self) -> Runs:
        """The step times of each launch."""
        return self._by_launch("step_s")

    @cached_property
    def s_per_token(self) -> Runs:
        """The same for one token; empty unless every step's tokens are known."""
        is_known = self._steady["s_per_token"].is_finite().fill_null(False).all()
        return self._by_launch("s_per_token") if is_known else []

    def stated(self, what: str) -> list[Any]:
        """The distinct known values of a part of the set-up."""
        if what == "tokens_per_step":
            each = (pl.col("tokens") / pl.col("steps")).median().round().cast(pl.Int64)
            values = self._steady.group_by("job_id").agg(each)["tokens"].to_list()
        elif what == "benchmark":
            values = [job["benchmark"] for job in self.jobs]
        else:
            values = [_SETUP[what](job) for job in self.jobs]
        return sorted({value for value in values if value is not None})

    def only(self, what: str) -> Any:
        values = self.stated(what)
        return values[0] if len(values) == 1 else None

    def figures(self) -> Row:
        step_s = self._steady["step_s"]
        mlperf = score(self.jobs)
        sources = {job["mfu_source"] for job in self.jobs}
        return {
            "name": self.name,
            "runs": len(self.jobs),
            "job_ids": [job["job_id"] for job in self.jobs],
            **{what: self.only(what) for what in SETUP},
            "steps": self._steady["steps"].sum(),
            "median_step_s": typical(self.step_s, statistics.median) if self.step_s else None,
            "p10_step_s": step_s.quantile(0.1, "linear"),
            "p90_step_s": step_s.quantile(0.9, "linear"),
            "tokens_per_s": self._mean(lambda job: job["tokens_per_s"]),
            "tflops_per_gpu": self._mean(lambda job: job["tflops_per_gpu"]),
            # An estimate from counters is not to be averaged with the real thing.
            "mfu": self._mean(lambda job: job["mfu"]) if len(sources) == 1 else None,
            "mfu_source": sources.pop() if len(sources) == 1 else None,
            "peak_tflops": self._mean(lambda job: job["peak_tflops"]),
            "goodput": self._mean(lambda job: job["goodput"]),
            "gpu_hours": _total(job["gpu_hours"] for job in self.jobs),
            "gpu_hours_per_billion_tokens": self._mean(_gpu_hours_per_billion_tokens),
            "cost_per_billion_tokens": self._mean(_cost_per_billion_tokens),
            "billed_cost_per_billion_tokens": self._billed_cost_per_billion_tokens(),
            "mlperf": asdict(mlperf) if mlperf else None,
        }

    def _mean(self, figure: Callable[[Row], float | None]) -> float | None:
        total = _total(map(figure, self.jobs))
        return None if total is None else total / len(self.jobs)

    def _billed_cost_per_billion_tokens(self) -> float | None:
        kept = self._steps.select(pl.col("tokens") * pl.col("kept_steps") / pl.col("steps"))
        cost, tokens = _total(job["cost"] for job in self.jobs), _total(kept["tokens"])
        return cost / tokens * BILLION if cost is not None and tokens else None


def _total(values: Iterable[float | None]) -> float | None:
    """Unknown if any part is."""
    listed = list(values)
    known = [value for value in listed if value is not None]
    return sum(known) if len(known) == len(listed) else None


def _gpu_hours_per_billion_tokens(job: Row) -> float | None:
    if not job["gpus"] or not job["tokens_per_s"]:
        return None
    return float(job["gpus"] / job["tokens_per_s"] * BILLION / S_PER_HOUR)


def _cost_per_billion_tokens(job: Row) -> float | None:
    gpu_hours = _gpu_hours_per_billion_tokens(job)
    if gpu_hours is None or job["cost"] is None or not job["gpu_hours"]:
        return None
    return float(gpu_hours * job["cost"] / job["gpu_hours"])


def _gpu_model(job: Row) -> str | None:
    """By its catalogue name, since drivers and schedulers spell one GPU differently."""
    written: str | None = job["gpu_model"]
    return gpu.name if written and (gpu := find_gpu(written)) else written


_SETUP: dict[str, Callable[[Row], Any]] = {
    "model": lambda job: job["model"] or job["benchmark"],
    "flops_per_token": lambda job: job["flops_per_token"] and round(job["flops_per_token"]),
    "precision": lambda job: job["precision"],
    "gpu_model": _gpu_model,
    "gpus": lambda job: job["gpus"],
}
SETUP = (*_SETUP, "tokens_per_step")
