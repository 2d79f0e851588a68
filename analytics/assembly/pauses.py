"""What blocked training between a log's steps: saves, evaluations and the restore."""

from collections.abc import Iterator, Sequence

from flopledger.analytics.assembly.log_facts import Fact, of_kind
from flopledger.analytics.assembly.model import Phase
from flopledger.core.facts import Kind
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry

Pauses = dict[Entry, int | None]
"""The length of each, where the log gives it."""


def pauses_in(between: Sequence[Fact]) -> Pauses:
    pauses: Pauses = {}
    if not between:
        return pauses
    if of_kind(between, Kind.EVAL_END):
        pauses[Entry.EVAL] = None
    if saves := _saves(between):
        spans = [(began["time_us"], ended and ended["time_us"]) for began, ended in saves]
        lengths_us = [max(end - start, 0) for start, end in spans if start and end]
        pauses[Entry.CHECKPOINT] = sum(lengths_us) if len(lengths_us) == len(saves) else None
    for entry in (Entry.EVAL, Entry.CHECKPOINT):
        timers = [fact for fact in of_kind(between, Kind.TIMER) if fact["name"] == entry]
        # Timers that give one step are of one pause, from several ranks; the slowest counts.
        each_s = {
            -fact["line"] if fact["step"] is None else fact["step"]: fact["duration_s"]
            for fact in sorted(timers, key=lambda fact: fact["duration_s"])
        }
        if each_s:
            pauses[entry] = round(sum(each_s.values()) * US_PER_S)
    return pauses


def _saves(between: Sequence[Fact]) -> list[tuple[Fact, Fact | None]]:
    """From the first rank that begins each save to the last that ends it."""
    saves: list[tuple[Fact, Fact | None]] = []
    for fact in of_kind(between, Kind.SAVE_START, Kind.SAVED):
        ended = saves[-1][1] if saves else None
        if fact["kind"] == Kind.SAVED:
            saves[-1:] = [(began, fact) for began, _ in saves[-1:]]
        elif not saves or (ended and (fact["time_us"] or 0) > (ended["time_us"] or 0)):
            saves.append((fact, None))
    return saves


def in_a_row(pauses: Pauses, start_us: int, untimed_us: int) -> list[Phase]:
    """The first pause with no timer is given the time that nothing else explains."""
    phases = []
    for entry, length_us in pauses.items():
        if length_us is None:
            length_us, untimed_us = untimed_us, 0
        phases.append(Phase(entry, start_us, start_us + length_us))
        start_us += length_us
    return phases


def closing_phases(tail: list[Fact], start_us: int, is_dated: bool) -> list[Phase]:
    """A pause with no timer lasts until the trainer says that it is done, if it does."""
    done = next(
        (f for f in of_kind(tail, Kind.END) if f["name"] == "trainer" and f["time_us"]), None
    )
    untimed_us = 0
    if done and is_dated:
        before = pauses_in([fact for fact in tail if fact["line"] < done["line"]])
        if None in before.values():
            untimed_us = max(done["time_us"] - start_us - sum(filter(None, before.values())), 0)
    return in_a_row(pauses_in(tail), start_us, untimed_us)


def restore_phases(head: list[Fact], first_step_us: int) -> list[Phase]:
    """Base weights load like a checkpoint, but hold no step, and so count as start-up."""
    timers = [fact for fact in of_kind(head, Kind.TIMER) if fact["name"] == Entry.RESTORE]
    if not timers or not of_kind(head, Kind.LOADED):
        return []
    later_us = [f["time_us"] for f in of_kind(head, Kind.CLOCK) if f["line"] > timers[-1]["line"]]
    end_us = min([first_step_us, timers[-1]["time_us"] or first_step_us, *later_us])
    return [Phase(Entry.RESTORE, end_us - round(timers[-1]["duration_s"] * US_PER_S), end_us)]


def with_saves_settled(facts: list[Fact], usual_us: int, end_silently: bool) -> Iterator[Fact]:
    """Give each save its step, and an end where the trainer prints none but carries on."""
    last: Fact | None = None
    position: int | None = None
    unfinished: Fact | None = None
    for fact in facts:
        kind = fact["kind"]
        carries_on = kind == Kind.STEP or (kind == Kind.END and fact["name"] == "trainer")
        if unfinished and carries_on and end_silently:
            yield unfinished | {"kind": Kind.SAVED, "time_us": None}
            unfinished = None
        if kind == Kind.STEP:
            last, position = fact, None
        elif kind in (Kind.SAVE_START, Kind.SAVED, Kind.EVAL_END):
            is_new_save = kind == Kind.SAVE_START and not unfinished and fact["time_us"]
            if fact["step"] is not None:
                position = fact["step"]
            elif kind != Kind.EVAL_END:
                if last and (position is None or (is_new_save and position > last["step"])):
                    position = _step_reached(last, fact, usual_us)
                fact = fact | {"step": position}
            unfinished = {Kind.SAVE_START: fact, Kind.SAVED: None}.get(kind, unfinished)
        yield fact


def _step_reached(last: Fact, save: Fact, usual_us: int) -> int:
    """With sparse logging, a save can begin some steps after the last that was printed."""
    if save["kind"] != Kind.SAVE_START or not (save["time_us"] and last["time_us"] and usual_us):
        return int(last["step"])
    return int(last["step"] + max(round((save["time_us"] - last["time_us"]) / usual_us), 0))
