"""`sacct -D -X -P`."""

from collections.abc import Iterable

from flopledger.simulator.formats.events import labels
from flopledger.simulator.formats.megatron_log import stamp
from flopledger.simulator.run import Run

_HEADER = (
    "Cluster|JobID|User|Account|State|ExitCode|Submit|Start|End|ElapsedRaw|NodeList|AllocTRES|"
    "Comment|JobName"
)
_TIME = "%Y-%m-%dT%H:%M:%S"


def text(runs: Iterable[Run], now_s: float) -> str:
    rows = [_HEADER]
    for run in runs:
        job, gpus = run.job, run.job.layout.ranks
        resources = f"gres/gpu:{job.hardware.name}={gpus},gres/gpu={gpus},node={job.hosts}"
        comment = " ".join(f"{name}={value}" for name, value in labels(run).items())
        for attempt in (attempt for attempt in run.attempts if attempt.start_s < now_s):
            state = attempt.state if attempt.end_s < now_s else "RUNNING"
            cells = (
                *(run.cluster.name, job.job_id, job.user, job.team, state),
                "1:0" if state == "FAILED" else "0:0",
                *(stamp(attempt.submit_s, _TIME), stamp(attempt.start_s, _TIME)),
                "Unknown" if state == "RUNNING" else stamp(attempt.end_s, _TIME),
                int(min(attempt.end_s, now_s) - attempt.start_s),
                *(run.cluster.host_list(attempt.hosts.tolist()), resources, comment, job.name),
            )
            rows.append("|".join(map(str, cells)))
    return "\n".join(rows) + "\n"
