"""The text report of `ncclras`. It lists only a minority of ranks, which may be those ahead."""

import re
from collections import Counter
from collections.abc import Iterator

from flopledger.core.errors import InputError
from flopledger.core.traces import UNLISTED
from flopledger.ingest.reading import Fact

MAX_RANKS = 2**20
_GROUP_ROW = re.compile(r"(?m)^ *(\d+) +\d+ +\d+ +[\d-]+ +(\d{1,7}) +\d+ +([A-Z]+) +[A-Z,]+ *$")
_SECTION = re.compile(r"(?m)^ *#(\d+)-\d+ \(([0-9a-f]+)\) ([A-Z]+) *$")
_COUNTS = re.compile(r"different (\w+) operation counts|different status")
_LAUNCHED = r"(?:launched up to operation (?P<count>\d{1,15})|(?P<none>not launched any \w+))"
_STATUS = r"status (?P<status>[A-Z]+)"
_MANY = re.compile(rf"\s*(?P<ranks>\d{{1,7}}) ranks (?:have (?:{_LAUNCHED}|{_STATUS})|reported )")
_ONE = re.compile(
    rf"\s*Rank (?P<rank>\d{{1,7}}) (?:has (?:{_LAUNCHED}|{_STATUS}) |reported .*)?-- "
    r"(?:GPU (?P<cuda>\d{1,3})(?: \(NVML (?P<nvml>\d{1,3})\))? managed by process "
    r"(?P<pid>\d{1,9}) on node (?P<host>\S+))?"
)
_MISSING = re.compile(r"\s*The missing ranks?: ([\d, ]+)")
_DEAD = re.compile(r"considered dead.*((?:\n *Process .*)*)")
_PROCESS = re.compile(r"Process (\d{1,9}) on node (\S+)")
_STATES = {
    "INIT": "starting",
    "RUNNING": "running",
    "FINALIZE": "finishing",
    "ABORT": "aborted",
    "NOCOMM": "absent",
    "UNKNOWN": "absent",
}


def ranks_in(report: str) -> list[Fact]:
    """Only the operations whose counts differ are counted, since no other count is printed."""
    groups = {number: (int(size), status) for number, size, status in _GROUP_ROW.findall(report)}
    if not groups:
        raise InputError("it has no table of communicators")
    if max(groups.values())[0] > MAX_RANKS:
        raise InputError(f"a communicator of {max(groups.values())[0]:,} ranks is not possible")
    comms: dict[str, _Comm] = {}
    ranks = 0
    _, *parts = _SECTION.split(report)
    for number, name, trouble, body in zip(*[iter(parts)] * 4, strict=True):
        if number not in groups:
            raise InputError(f"the table of communicators has no group {number}")
        if (key := f"0x{int(name, 16):x}") not in comms:
            if (ranks := ranks + groups[number][0]) > MAX_RANKS:
                raise InputError(f"its communicators have more than {MAX_RANKS:,} ranks in all")
            comms[key] = _Comm(*groups[number])
        comms[key].read(trouble, body)
    # With no trouble to name one, a communicator still tells the size of the job.
    widest = max(groups.values())
    if all(len(comm.ranks) < widest[0] for comm in comms.values()):
        comms[""] = _Comm(*widest)
    dead = {
        (host, int(pid)) for text in _DEAD.findall(report) for pid, host in _PROCESS.findall(text)
    }
    lost = {(host, int(pid)) for pid, host in _PROCESS.findall(report)}
    return [row | {"comm": name} for name, comm in comms.items() for row in comm.rows(dead, lost)]


class _Comm:
    def __init__(self, size: int, status: str) -> None:
        state = _STATES.get(status, "running")
        self.ranks: list[Fact] = [{"state": state, "host": "", "pid": 0} for _ in range(size)]
        self._counts: dict[str, dict[int, int]] = {}
        self._unlisted: dict[str, Counter[int]] = {}

    def _rank(self, number: str) -> Fact:
        if int(number) >= len(self.ranks):
            raise InputError(f"rank {number} is not in a communicator of {len(self.ranks)}")
        return self.ranks[int(number)]

    def read(self, trouble: str, body: str) -> None:
        state = {"INCOMPLETE": "unresponsive", "ERROR": "error"}.get(trouble)
        op, heading = None, None
        for line in body.splitlines():
            if about := _COUNTS.search(line):
                op, heading = about[1], None
            elif missing := _MISSING.match(line):
                for number in re.findall(r"\d{1,9}", missing[1]):
                    self._rank(number)["state"] = "unresponsive"
            elif many := _MANY.match(line):
                heading = many
                if op and (many["count"] or many["none"]):
                    self._unlisted.setdefault(op, Counter())[_count(many)] = int(many["ranks"])
            elif one := _ONE.match(line):
                self._read_rank(one, heading, op, state)

    def _read_rank(
        self, one: re.Match[str], heading: re.Match[str] | None, op: str | None, state: str | None
    ) -> None:
        rank = self._rank(one["rank"])
        if one["host"]:
            gpu_index = int(one["nvml"] or one["cuda"])
            rank |= {"host": one["host"], "pid": int(one["pid"]), "gpu_index": gpu_index}
        said = one if one["count"] or one["none"] or one["status"] else heading
        if state:
            rank["state"] = state
        elif said and said["status"]:
            rank["state"] = _STATES.get(said["status"], rank["state"])
        elif said and op:
            self._counts.setdefault(op, {})[int(one["rank"])] = _count(said)
            if said is heading:
                self._unlisted.setdefault(op, Counter())[_count(said)] -= 1

    def rows(self, dead: set[tuple[str, int]], lost: set[tuple[str, int]]) -> Iterator[Fact]:
        unnamed = [r for r in self.ranks if r["state"] == "unresponsive" and not r["host"]]
        if len(unnamed) == 1 == len(lost):
            unnamed[0]["host"], unnamed[0]["pid"] = next(iter(lost))
        rest = {op: sorted(+counts) for op, counts in self._unlisted.items()}
        for number, rank in enumerate(self.ranks):
            counts = {}
            if rank["state"] == "unresponsive":
                rank["state"] = "dead" if (rank["host"], rank["pid"]) in dead else rank["state"]
            for op in sorted({*self._counts, *rest}) if rank["state"] == "running" else ():
                listed = self._counts.get(op, {}).get(number)
                possible = rest.get(op, []) if listed is None else [listed]
                if len(possible) != 1:
                    rank["state"] = UNLISTED
                counts[op] = min(possible, default=0)
            yield rank | {
                "comm_rank": number,
                "comm_size": len(self.ranks),
                "launches": sum(counts.values()) if counts else None,
                "counts": " ".join(f"{op}={n}" for op, n in counts.items() if n),
            }


def _count(said: re.Match[str]) -> int:
    return int(said["count"] or 0)
