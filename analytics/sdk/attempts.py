"""A run's launches to the attempts of one job."""

import json
from collections.abc import Iterator
from typing import Any

import polars as pl

from flopledger.analytics.assembly.model import Attempt, Authority, Job, Sign
from flopledger.analytics.findings import name_ranks
from flopledger.analytics.sdk import timeline
from flopledger.analytics.sdk.launches import SdkLaunch, SdkPart, split_launches
from flopledger.core.facts import JOB_LABELS
from flopledger.core.failures import read_error
from flopledger.core.results import Cause, Entry

# More than this did not die without a word: their last records did not get through.
_MAX_SILENT = 16
_NO_GPU = "The SDK's ranks used no CUDA device, and each is counted as one GPU."
_CARRIED = "The trainer's step number falls back where no work is redone, so it was counted on."


def jobs(ranks: pl.DataFrame, rows: pl.DataFrame) -> list[Job]:
    """`rows` are those of the timeline ranks."""
    by_run = rows.partition_by("job", as_dict=True)
    found = []
    for (run,), own in sorted(ranks.partition_by("job", as_dict=True).items()):
        ids = set(own["scheduler_job"]) - {""}
        job = Job(run, streams=set(own["stream"]), aliases={run, *ids}, is_scheduled=True)
        for launch in split_launches(own, by_run.get((run,), rows.clear())):
            job.attempts += _attempts(launch, job.attempts)
        # A job's own `model_config` would mean a file that lay beside it.
        for attempt in job.attempts:
            job.settings |= {
                k: v for k, v in attempt.settings.items() if k in ("cluster", *JOB_LABELS)
            }
        job.settings.setdefault("run", run)
        found.append(job)
    return found


def _attempts(launch: SdkLaunch, earlier: list[Attempt]) -> list[Attempt]:
    rows = timeline.on_one_clock(launch.timeline)
    phases = timeline.phases_of(rows)
    steps = timeline.numbered(timeline.steps_of(rows, phases, launch.world_size), phases)
    is_resume = (pl.col("kind") == Entry.RESTORE.value) & (pl.col("index") == 0)
    loaded = next(iter(phases.filter(is_resume)["step"].drop_nulls().tail(1)), None)
    saved = _saved_as(loaded, earlier)
    if loaded is not None and saved is not None and len(steps):
        steps = timeline.resumed(steps, loaded, saved)
    # The trainer may number its saves as its steps, or by a count that never fell back.
    stated, carried = pl.col("step"), pl.col("carried")
    is_by_job = stated + carried > pl.col("reached") + 1  # a save may lie within the next step
    number = (
        pl.when(is_resume)
        .then(stated if saved is None else pl.lit(saved, pl.Int64))
        .when(carried > 0)
        .then(pl.when(is_by_job).then("reached").otherwise(stated + carried))
        .otherwise(stated)
    )
    # A phase belongs with the step before it, but a restore with the one after.
    at = pl.col("index") - (pl.col("kind") != Entry.RESTORE.value).cast(pl.Int64)
    phases = (
        phases.with_columns(at=at)
        .sort("at", "end_us")
        .join_asof(steps.select("part", "carried", reached="step", at="index"), on="at")
        .with_columns(pl.col("part").fill_null(0), step=number, stated_step=stated)
    )
    found: list[Attempt] = []
    for part in steps["part"].unique().sort().to_list() or [0]:
        own = SdkPart(launch, steps.filter(part=part), phases.filter(part=part))
        found.append(_attempt(own, found[-1] if found else None))
        restored = own.phases.filter(kind=Entry.RESTORE.value)["step"].drop_nulls().to_list()
        for attempt in (*earlier, *found[:-1]):
            attempt.saved_steps += restored  # a checkpoint that loads was saved
    last = found[-1]
    last.end_us = max(launch.last_heard_us, last.end_us or 0)
    _add_ending(last, launch)
    last.notes += _notes(launch, steps)
    return found


def _saved_as(stated: int | None, earlier: list[Attempt]) -> int | None:
    """The step in the latest checkpoint that the trainer gave this number."""
    if stated is None:
        return None
    for part in (attempt.sdk for attempt in reversed(earlier) if attempt.sdk):
        if len(saves := part.phases.filter(kind=Entry.CHECKPOINT.value, stated_step=stated)):
            return int(saves["step"][-1])
    return None


def _attempt(part: SdkPart, before: Attempt | None) -> Attempt:
    launch, steps, phases = part
    start_us = launch.ranks["started_us"].sort()[0]
    if before:
        start_us = before.end_us = phases.filter(kind=Entry.RESTORE.value)["start_us"].sort()[0]
        first_us = pl.min_horizontal("wait_from_us", "began_us")
        start = pl.when(pl.row_index() == 0).then(first_us).otherwise("start_us")
        steps = steps.with_columns(start_us=start)
    saves = phases.filter(kind=Entry.CHECKPOINT.value)
    return Attempt(
        start_us=start_us,
        end_us=max([start_us, *steps["end_us"].tail(1), *phases["end_us"].sort().tail(1)]),
        authority=Authority.EVENTS,
        hosts=launch.ranks["host"].unique(maintain_order=True).to_list(),
        steps=timeline.step_rows(steps),
        phases=timeline.as_phases(phases, steps),
        saved_steps=saves["step"].drop_nulls().to_list(),
        is_watched=True,
        settings=_settings(launch),
        sdk=part._replace(steps=steps),
    )


def _settings(launch: SdkLaunch) -> dict[str, str]:
    ranks = launch.ranks
    models = set(ranks["gpu_model"]) - {""}
    length = ranks["seq_len"].mean()
    seen: dict[str, Any] = {
        "trainer": "sdk",
        "gpus": launch.world_size,
        "cluster": ranks["cluster"][0],
        "gpu_model": models.pop() if len(models) == 1 else None,
        "seq_len": round(length) if isinstance(length, float) else None,
    }
    stated = json.loads(next((text for text in ranks["settings"] if text), "{}"))
    return {"run": launch.run} | {k: str(v) for k, v in seen.items() if v} | dict(stated)


def _add_ending(attempt: Attempt, launch: SdkLaunch) -> None:
    ranks = launch.ranks
    ended = ranks.filter(pl.col("state") != "").sort("time_us")
    badly = ended.filter(pl.col("state") != "COMPLETED")
    if badly.is_empty():
        # Ranks finish one by one, and a large job's last records may not all get through.
        if len(ended) and (ranks["state"][0] or 2 * len(ended) > len(ranks)):
            attempt.state, attempt.has_ended = "COMPLETED", True
        return
    # A rank that was killed outright says nothing, and its peers then fail for want of it.
    silent = ranks.filter(pl.col("state") == "", pl.col("time_us") < badly["time_us"][0])["rank"]
    failed = badly.filter(state="FAILED")
    attempt.state, attempt.has_ended = "FAILED" if len(failed) else "CANCELLED", True
    if 0 < len(silent) <= min(len(ended), _MAX_SILENT):
        attempt.state = "FAILED"
        detail = f"{name_ranks(silent.to_list())} died without a word, as from SIGKILL"
        attempt.signs.append(Sign(Cause.CRASH, badly["time_us"][0], detail))
    elif len(failed):
        rank, reason, time_us = failed.select("rank", "reason", "time_us").row(0)
        cause, words = read_error(reason) or (Cause.PROGRAM_ERROR, reason)
        attempt.signs.append(Sign(cause, time_us, f"rank {rank}: {words}"))


def _notes(launch: SdkLaunch, steps: pl.DataFrame) -> Iterator[str]:
    ranks = launch.ranks
    if len(dropping := ranks.filter(pl.col("dropped") > 0)):
        yield (
            f"The SDK dropped {dropping['dropped'].sum():,} records on "
            f"{name_ranks(dropping['rank'].to_list())}, because its queues were full. Steps "
            "between those that arrived are counted, but not the phases among them."
        )
    if len(ranks) < launch.world_size and ranks["state"].ne("").any():
        yield (
            f"Only {len(ranks):,} of {launch.world_size:,} ranks reported through the SDK; the "
            "others are taken to have had as many tokens."
        )
    if len(steps) and ranks["gpu_model"].eq("").all():
        yield _NO_GPU
    if len(steps) and steps["carried"][-1]:
        yield _CARRIED
