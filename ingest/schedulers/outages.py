"""Node states to `node_down` and `node_up`, which are paired by host and reason."""

from typing import Any, NamedTuple

Event = dict[str, Any]
"""The columns of an event table, with `time` in whole epoch seconds."""


class Outage(NamedTuple):
    host: str
    state: str
    reason: str
    since_s: int | None


def outage_events(
    before: Event | None, outage: Outage | None, now_s: int, cluster: str
) -> tuple[Event | None, list[Event]]:
    """Given the node's open `node_down`: the one that is open now, and the events to send."""
    if before and outage and before["reason"] == outage.reason:
        return before, []
    events = []
    time_s = min(outage.since_s or now_s, now_s) if outage else now_s
    if before:
        # Up must follow down, even when both fall in one second.
        time_s = max(time_s, before["time"] + 1)
        events.append(before | {"event": "node_up", "time": time_s, "state": None})
    if not outage:
        return None, events
    down = {"event": "node_down", "time": time_s, "cluster": cluster, "hosts": outage.host}
    down |= {"state": outage.state, "reason": outage.reason}
    return down, [*events, down]
