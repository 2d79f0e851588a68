"""Cut a job's events into attempts: at each start and end, and where they show a restart."""

from collections.abc import Iterator

from flopledger.analytics.assembly.event_steps import Event, began_us
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry

PHASES = (Entry.CHECKPOINT, Entry.RESTORE, Entry.EVAL, Entry.DATA_WAIT)
# The hosts of one attempt say the same thing within this of one another.
_ECHO_US = 30 * US_PER_S


class _Group:
    def __init__(self, labels: set[str]) -> None:
        self.events: list[Event] = []
        self._labels = labels
        """The `attempt` of every step so far, so that a late one opens no new attempt."""
        self._kinds: set[str] = set()
        self._step: Event | None = None
        self._restore: Event | None = None
        """The latest, if no step came after it."""

    def add(self, event: Event) -> None:
        self.events.append(event)
        self._kinds.add(event["event"])
        if event["event"] == "step":
            self._step, self._restore = event, None
            self._labels.update(filter(None, [event["attempt"]]))
        elif event["event"] == "restore":
            self._restore = event

    def has_step(self, event: Event) -> bool:
        """Whether it is a second rank's report of the last step."""
        if event["event"] != "step" or event["step"] is None or not self._step or self._restore:
            return False
        return bool(event["step"] == self._step["step"])

    def is_ended_by(self, event: Event) -> bool:
        if event["event"] == "start":
            return not self._kinds <= {"submit"}
        if event["event"] == "restore" and "start" not in self._kinds:
            # A trainer that reports no starts shows each by loading its checkpoint.
            if self._restore:
                return bool(began_us(event) - self._restore["time_us"] > _ECHO_US)
            return self._step is not None and began_us(event) >= self._step["time_us"]
        if event["event"] != "step" or not (last := self._step):
            return False
        falls_back = None not in (event["step"], last["step"]) and event["step"] <= last["step"]
        is_resized = None not in (event["gpus"], last["gpus"]) and event["gpus"] != last["gpus"]
        is_relabelled = (
            event["attempt"] and last["attempt"] and event["attempt"] not in self._labels
        )
        return bool(falls_back or is_resized or is_relabelled)

    def next_group(self, opening: Event) -> "_Group":
        """It takes over the events that led up to its opening one."""
        leading = ("submit",) if opening["event"] == "restore" else ("submit", "restore")
        cut = len(self.events)
        while cut > 1 and self.events[cut - 1]["event"] in leading:
            cut -= 1
        group = _Group(self._labels)
        for event in self.events[cut:]:
            group.add(event)
        del self.events[cut:]
        return group


def split_attempts(events: list[Event]) -> Iterator[list[Event]]:
    """`events` are in order of time."""
    labels: set[str] = set()
    group, previous = _Group(labels), ("", 0)
    for event in _ends_last(events):
        kind, time_us = event["event"], event["time_us"]
        is_echo = (
            kind in ("start", "end") and previous[0] == kind and time_us - previous[1] < _ECHO_US
        )
        if is_echo or group.has_step(event):
            continue
        previous = (kind, time_us)
        if group.is_ended_by(event):
            ended, group = group, group.next_group(event)
            yield ended.events
        group.add(event)
        if kind == "end":
            yield group.events
            group = _Group(labels)
    if group.events:
        yield group.events


def _ends_last(events: list[Event]) -> list[Event]:
    """Work that began before an end is that attempt's, though a trainer's clock put it after."""
    ordered: list[Event] = []
    for event in events:
        is_work = event["event"] in ("step", *PHASES)
        follows_end = bool(ordered) and ordered[-1]["event"] == "end"
        is_late = is_work and follows_end and began_us(event) < ordered[-1]["time_us"]
        ordered.insert(len(ordered) - is_late, event)
    return ordered
