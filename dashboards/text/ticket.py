"""One finding as a ticket for the provider."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime

from flopledger.core.errors import FlopledgerError
from flopledger.core.hosts import short_host
from flopledger.core.redaction import anonymous
from flopledger.dashboards.blocks import Row
from flopledger.dashboards.sections.findings import commands_in
from flopledger.dashboards.views import Views
from flopledger.dashboards.wording import amount, counted, in_words, printable

_MAX_FAULTS = 10
_LETTER = re.compile(r"[^\W\d_]")
_PLACE_PARTS = ("cluster", "rack", "switch", "nvlink_domain", "gpu_model")


def ticket(views: Views, finding_id: str) -> str:
    finding = views.one("SELECT * FROM findings WHERE finding_id = %(id)s", id=finding_id.lower())
    if not finding:
        raise FlopledgerError(f"there is no finding {finding_id!r}; `report` shows each one's id")
    job = views.one("SELECT * FROM jobs WHERE job_id = %(job)s", job=finding["job_id"])
    hosts = [short_host(host) for host in finding["hosts"]] or [""]
    places = views.rows(
        f"SELECT host, {', '.join(f'max({part}) AS its_{part}' for part in _PLACE_PARTS)} "
        "FROM places WHERE kind != 'pod' AND host IN %(hosts)s GROUP BY host",
        hosts=tuple(hosts),
    )
    faults = views.rows(
        "SELECT * FROM faults WHERE host IN %(hosts)s AND blame != 'application' "
        f"ORDER BY start DESC LIMIT {_MAX_FAULTS}",
        hosts=tuple(hosts),
    )
    names = _private_names(views)
    hardware = ["GPU", *finding["hosts"], *hosts, *finding["gpus"]]

    def clean(text: str) -> str:
        folded = text.lower()
        return anonymous(text, [name for name in names if name in folded], hardware)

    lines = _lines(finding, job, {place["host"]: place for place in places}, faults, clean)
    return "\n".join(map(printable, lines))


def _private_names(views: Views) -> set[str]:
    """A job's or a pod's name is often made from a person's. A bare number is nobody's name."""
    rows = views.rows(
        "SELECT DISTINCT arrayJoin([user, team, "
        # A job named with one plain word, such as "log", must not take that word from every line.
        "if(match(job_id, '^[A-Za-z]+$'), concat('job ', job_id), job_id)]) AS name FROM jobs "
        "UNION DISTINCT SELECT arrayJoin([name, pod]) FROM "
        "(SELECT DISTINCT name, pod FROM place_facts WHERE kind = 'pod')"
    )
    return {row["name"].lower() for row in rows if _LETTER.search(row["name"] or "")}


def _time(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC" if moment else "not recorded"


def _lines(
    finding: Row, job: Row, places: dict[str, Row], faults: list[Row], clean: Callable[[str], str]
) -> Iterator[str]:
    """Only what came from an input is cleaned: a team may be named "test" or "node"."""
    hosts, kind = finding["hosts"], in_words(finding["kind"])
    where = hosts[0] if len(hosts) == 1 else counted(len(hosts), "node")
    yield f"Subject: {kind[0].upper()}{kind[1:]}" + f" on {where}" * bool(hosts)
    yield from ("", clean(finding["summary"]), "", "Hardware")
    for host in hosts:
        place = places.get(short_host(host), {})
        parts = ((part.replace("_", " "), place.get(f"its_{part}")) for part in _PLACE_PARTS)
        yield ", ".join([f"- Node {host}", *(f"{name} {clean(it)}" for name, it in parts if it)])
    yield from (f"- GPU {gpu}" for gpu in finding["gpus"])
    if not (hosts or finding["gpus"]):
        yield "- The evidence names no node or GPU."
    yield from ("", "Times", f"- Began: {_time(finding['start'])}")
    yield from (f"- Last seen: {_time(finding['end'])}", "", "Effect")
    if job.get("gpus"):
        # A job's id can be made from a path or a run's name, which may be a person's.
        number = f" {job['job_id']}" * job["job_id"].replace("_", "").isdecimal()
        yield f"- Job{number}: {job['gpus']:,} × {clean(job['gpu_model'] or 'GPU')}"
    yield f"- GPU-hours lost: {amount(finding['cost_gpu_hours'])}"
    if finding["slowdown"]:
        yield f"- Steps took {finding['slowdown']:.2f} times as long"
    yield from ("", "Evidence", *(f"- {clean(line)}" for line in finding["evidence"]))
    if others := [fault for fault in faults if fault["fault_id"] != finding["fault_id"]]:
        yield from ("", "Other faults of these nodes")
        yield from (f"- {_time(fault['start'])}: {clean(fault['summary'])}" for fault in others)
    commands = [command.text for command in commands_in(finding["action"])]
    yield from ("", "Action")
    if exclusions := [command for command in commands if command.startswith("sbatch")]:
        yield "- Please test this hardware, and repair or replace it."
        yield from (f"- Until then, jobs can avoid it with: {command}" for command in exclusions)
        yield from (f"- To take it out of service: {c}" for c in commands if c not in exclusions)
    elif commands or not hosts:
        yield f"- {clean(finding['action'])}"
    else:
        # The rest of the action asks for our scheduler's records, which the provider has not.
        yield "- Please test this hardware, and repair or replace it."
