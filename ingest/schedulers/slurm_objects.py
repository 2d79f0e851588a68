"""One of Slurm's JSON objects, whose fields change shape from one version to the next."""

from collections.abc import Iterator
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.hosts import MAX_HOSTS, count_hosts, expand_hosts
from flopledger.ingest.schedulers import slurm_controller as controller
from flopledger.ingest.schedulers import slurm_nodes
from flopledger.ingest.schedulers.slurm_jobs import STEP_OUT_OF_MEMORY, Record
from flopledger.ingest.schedulers.slurm_nodes import Node, Place
from flopledger.ingest.schedulers.slurm_values import OPEN_STATES, STATES, Gpus, gres_gpus

Object = dict[str, Any]

_NO_VALUE = 0xFFFFFFFE  # and one more is INFINITE


def field(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def number(item: Any, path: str) -> int | None:
    """Since 23.02 most numbers are `{set, infinite, number}`."""
    value = field(item, path)
    if isinstance(value, dict):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    if isinstance(value, str) and value.isascii() and value.isdecimal():
        value = int(value[:20])
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return int(value) if is_number and 0 <= value < _NO_VALUE else None


def text(item: Any, path: str) -> str:
    """Since 23.11 states and features are lists."""
    value = field(item, path)
    parts = value if isinstance(value, list) else [value]
    return ",".join(str(part) for part in parts if isinstance(part, str | int)).strip()


def items(item: Any, path: str) -> Iterator[Any]:
    return iter(value if isinstance(value := field(item, path), list) else ())


def _numbers(item: Object, **paths: str) -> Record:
    found = {name: number(item, path) for name, path in paths.items()}
    return {name: str(value) for name, value in found.items() if value is not None}


def taken_s(reply: Object) -> int | None:
    """No reply says when it was made, but that was no earlier than anything it tells of."""
    times_s = [number(reply, key) for key in ("last_update", "last_backfill")]
    for job in items(reply, "jobs"):
        has_started = text(job, "job_state").startswith("RUNNING")
        keys = ("submit_time", "last_sched_evaluation", *(["start_time"] if has_started else []))
        times_s += [number(job, key) for key in keys]
    return max(filter(None, times_s), default=None)


def errors(reply: Object) -> list[str]:
    told = (text(one, "description") or text(one, "error") for one in items(reply, "errors"))
    return [f"Slurm answered with an error: {message[:200]}" for message in told if message]


def job_record(job: Object, cluster: str, seen_s: int | None) -> Record:
    record = _known_to_controller(job, seen_s) if "job_state" in job else _accounted(job)
    return record | {
        "jobname": text(job, "name"),
        "cluster": text(job, "cluster") or cluster,
        "account": text(job, "account"),
        "nodelist": text(job, "nodes"),
        "failednode": text(job, "failed_node"),
        "exitcode": _exit_code(job),
    }


def _state(flags: str) -> str:
    """A base state and its flags. sacct's text shows REQUEUED or RESIZING in place of the base."""
    words = flags.upper().split(",")
    is_shown = (word for word in words[1:] if word in STATES and word not in OPEN_STATES)
    return next(is_shown, words[0])


def _exit_code(job: Object) -> str:
    if (status := number(job, "exit_code")) is not None:  # wait()'s, before 23.11
        return f"{status >> 8 & 255}:{status & 127}"
    code = number(job, "exit_code.return_code")
    signal = number(job, "exit_code.signal.id") or number(job, "exit_code.signal.signal_id")
    return f"0:{signal}" if signal else "" if code is None else f"{code}:0"


def _accounted(job: Object) -> Record:
    ids = controller.job_ids(
        str(number(job, "job_id") or text(job, "job_id")),
        (number(job, "array.job_id"), number(job, "array.task_id")),
        (number(job, "het.job_id"), number(job, "het.job_offset")),
    )
    tres = (
        f"{'/'.join(filter(None, (text(one, 'type'), text(one, 'name'))))}={count}"
        for one in items(job, "tres.allocated")
        if (count := number(one, "count")) is not None
    )
    state = _state(text(job, "state.current") or text(job, "state"))
    if state == "CANCELLED" and (killer := text(job, "kill_request_user")):
        state += f" by {killer}"
    is_killed = any("OUT_OF_MEMORY" in text(step, "state") for step in items(job, "steps"))
    times = {name: f"time.{name}" for name in ("start", "end")}
    return _numbers(
        job, **times, submit="time.submission", elapsedraw="time.elapsed", timelimitraw="time.limit"
    ) | {
        "jobid": ids["jobidraw"],
        "jobidraw": ids["jobid"],
        "user": text(job, "user") or text(job, "association.user"),
        "comment": text(job, "comment.job"),
        "state": state,
        "alloctres": ",".join(tres),
        "cause": STEP_OUT_OF_MEMORY if is_killed else "",
    }


def _known_to_controller(job: Object, seen_s: int | None) -> Record:
    state = _state(text(job, "job_state"))
    record = _numbers(
        job, submit="submit_time", start="start_time", end="end_time", timelimitraw="time_limit"
    )
    start_s, end_s = number(job, "start_time"), number(job, "end_time")
    if start_s and state != "PENDING":
        # A running job's end_time is a forecast. It has lasted until this reply.
        until_s = (seen_s if state in OPEN_STATES else end_s) or start_s
        resumed_s = number(job, "suspend_time") or start_s
        latest_s = 0 if state == "SUSPENDED" else max(until_s - resumed_s, 0)
        record["elapsedraw"] = str((number(job, "pre_sus_time") or 0) + latest_s)
    hosts, detail = expand_hosts(text(job, "nodes")), list(map(str, items(job, "gres_detail")))
    record |= controller.gres(
        list(zip(hosts, detail, strict=True)) if len(hosts) == len(detail) else [],
        text(job, "tres_per_job"),
        (text(job, "tres_per_node"), number(job, "node_count")),
        (text(job, "tres_per_task"), number(job, "tasks")),
    )
    record |= controller.job_ids(
        str(number(job, "job_id") or text(job, "job_id")),
        (number(job, "array_job_id"), number(job, "array_task_id")),
        (number(job, "het_job_id"), number(job, "het_job_offset")),
    )
    return (
        record
        | controller.ending(state, text(job, "state_reason"))
        | {"user": text(job, "user_name"), "comment": text(job, "comment"), "state": state}
        | {"alloctres": text(job, "tres_alloc_str")}
    )


def nodes(item: Object, cluster: str, seen_s: int | None) -> list[Node]:
    """scontrol has an object for each node, and sinfo since 23.02 one for each like group."""
    if isinstance(item.get("nodes"), dict):
        node = Node(
            name=text(item, "nodes.nodes"),
            state=text(item, "node.state") or None,
            reason=text(item, "reason.description"),
            since_s=number(item, "reason.time") or None,
            seen_s=seen_s,
            gpus=gres_gpus(text(item, "gres.total")) if "gres" in item else Gpus(),
            features=text(item, "features.total"),
            cluster=cluster,
        )
        return slurm_nodes.each_of(node) if node.name else []
    times_s = (number(item, key) for key in ("last_busy", "slurmd_start_time", "boot_time"))
    node = Node(
        name=text(item, "name"),
        state=f"{text(item, 'state')},{text(item, 'state_flags')}".strip(",") or None,
        reason=text(item, "reason"),
        since_s=number(item, "reason_changed_at") or None,
        seen_s=max(filter(None, (seen_s, *times_s)), default=None),
        hostname=text(item, "hostname"),
        instance=text(item, "instance_id"),
        gpus=gres_gpus(text(item, "gres")) if "gres" in item else Gpus(),
        features=text(item, "features"),
        cluster=text(item, "cluster_name") or cluster,
    )
    return slurm_nodes.each_of(node)


def topology(item: Object) -> list[Place]:
    kinds = ("tree.switches", "switch", "switch"), ("block.blocks", "block", "nvlink_domain")
    listed = [
        (level, text(one, key), text(one, "nodes"))
        for path, key, level in kinds
        for one in items(item, path)
    ]
    # A node is on one switch and in one block.
    if sum(count_hosts(hostlist) for _, _, hostlist in listed) > len(kinds) * MAX_HOSTS:
        raise InputError(f"its host lists name more than {MAX_HOSTS:,} hosts")
    return [place for one in listed for place in slurm_nodes.topology(*one)]
