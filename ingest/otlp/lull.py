"""How long to wait for one more request before a group is closed.

A commit costs as much as a hundred scrapes. Senders that wait for their answers should not be kept
waiting, but nodes that each keep their own pace should share commits however few they are.
"""

SHORTEST_S, LONGEST_S = 0.01, 0.25
# It grows while more than one group in eight is closed too soon.
_LONGER, _SHORTER = 2.0, 0.9


class Lull:
    """Learns from what comes first after a lull has closed a group: a request, or an answer."""

    def __init__(self) -> None:
        self.length_s = SHORTEST_S
        self._is_in_doubt = False

    def closed_a_group(self) -> None:
        self._is_in_doubt = True

    def requested(self) -> None:
        self._settle(_LONGER)

    def answered(self) -> None:
        self._settle(_SHORTER)

    def _settle(self, factor: float) -> None:
        if self._is_in_doubt:
            self.length_s = min(max(self.length_s * factor, SHORTEST_S), LONGEST_S)
            self._is_in_doubt = False
