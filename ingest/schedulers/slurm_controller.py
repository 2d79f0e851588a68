"""The controller's `Key=value` text: scontrol's records, its configuration and its job log."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from flopledger.core.errors import InputError
from flopledger.ingest.schedulers import slurm_values as values
from flopledger.ingest.schedulers.slurm_jobs import Record

OPENING = re.compile(r"(?i)\s*(JobId|NodeName|SwitchName|BlockName|PartitionName)=\S")
_INDENTED_PAIR = re.compile(r"\s+[A-Z][\w:/]*=")
_KEY = re.compile(r"(?:^|(?<=\s))([A-Za-z][\w:/]*)=")
# A user's text can hold a `word=` of its own. These are what Slurm prints after it, or at its end.
_FREE_TEXT = {
    "jobname": re.compile(r"\s(?=UserId=)"),
    "name": re.compile(r"\s(?=JobState=|UserId=)"),
    "comment": re.compile(r"\s(?=StdErr=)"),
    "reason": re.compile(r"\[[^\[\]@]*@[^\[\]]+\]"),
    "command": re.compile(r"\s(?=WorkDir=|SubmitLine=)"),
    "submitline": re.compile(r"\s(?=WorkDir=)"),
}
_SLURMS_KEY = re.compile(r"\s(?=[A-Z][a-z]+[A-Z]\w*=|(Dependency|Power|Extra|Comment)=)|$")
_NODE_LINE = re.compile(r"\bNodes=(\S+) CPU_IDs=\S* Mem=\S* GRES(?:_IDX)?=(\S*)")
_RENAMED = {
    "jobname": ("jobname", "name"),
    "cluster": ("cluster",),
    "account": ("account",),
    "comment": ("comment",),
    "state": ("jobstate",),
    "submit": ("submittime",),
    "start": ("starttime",),
    "end": ("endtime",),
    "elapsed": ("runtime",),
    "nodelist": ("nodelist",),
    "exitcode": ("exitcode",),
    "failednode": ("failednode",),
}


@dataclass
class Entry:
    line: int
    kind: str
    """Its first key, in lower case."""
    lines: list[str] = field(default_factory=list)

    def pairs(self) -> Record:
        """Keys are in lower case, and the first of a name counts."""
        found: Record = {}
        for text in self.lines:
            for key, value in _pairs(_NODE_LINE.sub("", text)):
                found.setdefault(key, value)
        return found


def entries(lines: Iterable[tuple[int, str]]) -> Iterator[Entry]:
    """scontrol indents the later lines of a record, but pasting can lose that."""
    entry, is_after_gap = None, False
    for number, text in lines:
        if opening := OPENING.match(text):
            if entry:
                yield entry
            entry = Entry(number, opening[1].lower())
        elif entry and is_after_gap and text.strip() and not _INDENTED_PAIR.match(text):
            yield entry
            entry = None
        is_after_gap = not text.strip()
        if entry and not is_after_gap and not text.lstrip().startswith("#"):
            entry.lines.append(text)
    if entry:
        yield entry


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    match = _KEY.search(text)
    while match:
        key, start = match[1].lower(), match.end()
        closing = _FREE_TEXT.get(key)
        free = closing and (closing.search(text, start) or _SLURMS_KEY.search(text, start))
        match = _KEY.search(text, free.end() if free else start)
        yield key, text[start : match.start() if match else None].strip()


def job_record(entry: Entry) -> Record:
    pairs = entry.pairs()
    if "jobstate" not in pairs:
        raise InputError("the job has no JobState")
    record = {
        name: value
        for name, keys in _RENAMED.items()
        for key in reversed(keys)
        if (value := pairs.get(key)) is not None
    }
    limit = pairs.get("timelimit", "")
    record["timelimitraw" if limit.isdecimal() else "timelimit"] = limit
    record["user"] = re.sub(r"\(\d+\)$", "", pairs.get("userid", ""))
    # Before 23.02, TRES was the request of a waiting job and the allocation of any other.
    record["alloctres"] = pairs.get("alloctres", pairs.get("tres", ""))
    record |= job_ids(
        pairs["jobid"],
        (pairs.get("arrayjobid"), pairs.get("arraytaskid")),
        (pairs.get("hetjobid"), pairs.get("hetjoboffset")),
    )
    record |= ending(record["state"], pairs.get("reason", ""))
    asked = pairs.get("job_gres", "").replace("(null)", "") or pairs.get("tresperjob", "")
    per_node = pairs.get("trespernode") or pairs.get("gres", "")
    detail = _NODE_LINE.findall("\n".join(entry.lines))
    held = gres(
        detail,
        asked,
        (per_node, pairs.get("numnodes")),
        (pairs.get("trespertask", ""), pairs.get("numtasks")),
    )
    # Silence proves nothing in a record that is cut short. The completion log shows no requests.
    if "runtime" in pairs and ("command" in pairs or asked or per_node or held["gres"] != "gpu:0"):
        record |= held
    return record


def job_ids(raw_id: str, array: tuple[object, object], parts: tuple[object, object]) -> Record:
    """The controller's own id, and the one under which sacct lists it."""
    if not re.fullmatch(values.JOB_ID, raw_id):
        raise InputError(f"{raw_id[:40]!r} is not a job id")
    for (leader, member), joint in ((array, "_"), (parts, "+")):
        if str(leader).isdecimal() and int(str(leader)) and re.fullmatch(r"\d{1,9}", str(member)):
            return {"jobid": raw_id, "jobidraw": f"{leader}{joint}{member}"}
    return {"jobid": raw_id, "jobidraw": raw_id}


def ending(state: str, reason: str) -> Record:
    """Until a job ends, its Reason says why it waits."""
    return {} if state in values.OPEN_STATES else {"cause": reason}


def gres(detail: list[tuple[str, str]], asked: str, *asked_of_each: tuple[str, object]) -> Record:
    """The controller knows a job's GPUs even where accounting does not track them."""
    indices, held = "", values.Gpus()
    with suppress(InputError):  # indices past any real node's
        indices, held = values.held_gpus(detail)
    counts = [held, values.gres_gpus(asked)]
    for request, times in asked_of_each:
        each, many = values.gres_gpus(request), re.match(r"\d{1,7}", str(times))
        counts.append(each._replace(number=(each.number or 0) * int(many[0] if many else 0)))
    gpus = next((one for one in counts if one.number), values.Gpus(0))
    total = ":".join(filter(None, ("gpu", gpus.model, str(gpus.number))))
    return {"gres": total, "gpu_indices": indices}
