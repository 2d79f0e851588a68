"""The facts of one MLPerf log to its runs, each of which is a single attempt."""

from collections.abc import Iterator, Sequence
from typing import Any

from flopledger.analytics.assembly.endings import end_state, widen_to_evidence
from flopledger.analytics.assembly.log_facts import Fact, of_kind, settings_of
from flopledger.analytics.assembly.model import STEP_ROWS, Attempt, Phase
from flopledger.core.facts import Kind
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry

# The benchmark's data are packed to this length, which its logs leave out.
_LORA_BENCHMARK, _LORA_SEQ_LEN = "llama2_70b_lora", 8192


def attempts(facts: Sequence[Fact]) -> list[Attempt]:
    return [_attempt(run) for run in _runs(facts) if of_kind(run, Kind.STEP)]


def _runs(facts: Sequence[Fact]) -> Iterator[list[Fact]]:
    run: list[Fact] = []
    has_steps = has_ended = False
    for fact in facts:
        if fact["kind"] == Kind.LAUNCH and has_steps:
            # Events from clearing caches come just before init_start, and open the next run.
            ends = [i for i, earlier in enumerate(run) if earlier["kind"] in (Kind.END, Kind.STEP)]
            cut = ends[-1] + 1 if has_ended else len(run)
            yield run[:cut]
            run, has_steps, has_ended = run[cut:], False, False
        run.append(fact)
        has_steps |= fact["kind"] == Kind.STEP
        has_ended |= fact["kind"] == Kind.END
    yield run


def _attempt(facts: list[Fact]) -> Attempt:
    settings = {name: value for name, value in settings_of(facts).items() if "." not in name}
    settings["trainer"] = "mllog"
    settings |= {"benchmark": settings["model"]} if "model" in settings else {}
    if "lora" in settings.get("model", ""):
        settings["lora"] = "True"
    batch_text = settings.get("global_batch", "").removesuffix(".0")
    batch = int(batch_text) if batch_text.isdecimal() else 0
    began_us, stopped_us = _first_time(facts, Kind.LOOP_START), _first_time(facts, Kind.END)
    points = _progress(facts, batch, "gpt3." if settings.get("model") == "gpt3" else "")
    is_timed = bool(points) and all(point["time_us"] for point in points.values())

    rows: list[dict[str, Any]] = []
    cursor_us, done = began_us, 0
    for step, point in sorted(points.items()):
        row = {"step": step, "count": step - done, "reported_s": point["duration_s"]}
        if is_timed:
            own_us = round((point["duration_s"] or 0) * US_PER_S) * (step - done)
            start_us = cursor_us or point["time_us"] - own_us
            cursor_us = max(point["time_us"], start_us)
            row |= {"start_us": start_us, "end_us": cursor_us}
        rows.append(row | {"loss": point["loss"]})
        done = step

    attempt = Attempt(
        start_us=rows[0]["start_us"] if is_timed else None,
        end_us=cursor_us if is_timed else None,
        state=end_state(facts),
        steps=STEP_ROWS.from_rows(rows),
        phases=list(_evaluations(facts)),
        is_watched=True,
        settings=settings,
    )
    widen_to_evidence(attempt, facts)
    if attempt.state == "COMPLETED" and began_us and stopped_us:
        attempt.time_to_train_s = (stopped_us - began_us) / US_PER_S
    if not points and not batch:
        attempt.notes.append("The log counts samples but states no global_batch_size.")
    elif not points:
        attempt.notes.append("The log counts its progress in no known unit, so it has no steps.")
    elif not is_timed:
        attempt.notes.append("The log's events have no time_ms, so only its steps are counted.")
    if any(point["name"] == "gpt3.accuracy" for point in points.values()):
        attempt.notes.append("The log does not time its evaluations, so step times include them.")
    if settings.get("model") == _LORA_BENCHMARK and "seq_len" not in settings:
        attempt.settings["seq_len"] = str(_LORA_SEQ_LEN)
        attempt.notes.append(
            f"The log states no sequence length, so it is the benchmark's {_LORA_SEQ_LEN:,}."
        )
    return attempt


def _first_time(facts: list[Fact], kind: Kind) -> int | None:
    return min((fact["time_us"] for fact in of_kind(facts, kind) if fact["time_us"]), default=None)


def _progress(facts: list[Fact], batch: int, prefix: str) -> dict[int, Fact]:
    """For each number of steps done, the event that shows it best."""
    points: dict[int, Fact] = {}
    for name in ("tracked", "loss", "eval", "accuracy"):
        events = [fact for fact in of_kind(facts, Kind.STEP) if fact["name"] == prefix + name]
        if not events or (name in ("loss", "accuracy") and points):
            continue
        done = _steps_done(events, batch)
        # Some submitters count a step's samples before it and not after.
        offset = 1 if name in ("tracked", "loss") and done and min(done) == 0 else 0
        for steps, event in zip(done, events, strict=False):
            if steps + offset:
                points.setdefault(steps + offset, event)
    return points


def _steps_done(events: list[Fact], batch: int) -> list[int]:
    if all(event["samples"] is not None for event in events):
        return [round(event["samples"] / batch) for event in events] if batch else []
    steps = [event["step"] or 0 for event in events]
    # In round v5.0, `step` is a count of samples.
    if batch > 1 and all(step % batch == 0 for step in steps):
        return [step // batch for step in steps]
    return steps


def _evaluations(facts: list[Fact]) -> Iterator[Phase]:
    marks = [fact for fact in of_kind(facts, Kind.EVAL_START, Kind.EVAL_END) if fact["time_us"]]
    start_us = None
    for mark in sorted(marks, key=lambda fact: (fact["time_us"], fact["line"])):
        if mark["kind"] == Kind.EVAL_START:
            start_us = start_us or mark["time_us"]
        elif start_us:
            yield Phase(Entry.EVAL, start_us, mark["time_us"])
            start_us = None
