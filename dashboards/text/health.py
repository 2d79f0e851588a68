"""The text report's part on the nodes: findings that belong to no job, checks and reliability."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from flopledger.dashboards.blocks import Row
from flopledger.dashboards.document import Document
from flopledger.dashboards.wording import counted, field, number

_MAX_FINDINGS = 5
_MAX_EVIDENCE = 3
_MAX_FLEETS = 4
_ORDER = ("lemon_node", "failed_check", "gpu_fault")
_LABELS = {"lemon_node": "Lemon", "failed_check": "Check", "gpu_fault": "Fault"}


def health_lines(document: Document, width: int, *, in_full: bool) -> Iterator[str]:
    findings = sorted(document["findings"], key=_attention)
    if findings:
        kinds = Counter(finding["kind"] for finding in findings)
        counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
        yield from field(
            "Nodes", f"{counted(len(findings), 'finding')} with no job: {counts}", width
        )
    for finding in findings if in_full else findings[:_MAX_FINDINGS]:
        yield from field(_LABELS.get(finding["kind"], ""), _finding(finding), width)
        yield from field("Next step", finding["action"], width)
    if not in_full and len(findings) > _MAX_FINDINGS:
        yield from field("", f"{len(findings) - _MAX_FINDINGS:,} more; --all shows them.", width)
    if document["checks"]:
        yield from field("Checks", _checks(document["checks"]), width)
    failing = [fleet for fleet in document["reliability"] if fleet["failures"] and fleet["mtbf_h"]]
    # One failure of one job says nothing of a fleet, and its ledger has told of it already.
    if in_full or len(document["jobs"]) != 1:
        for fleet in failing if in_full else failing[:_MAX_FLEETS]:
            yield from field("MTBF", _reliability(fleet), width)


def _attention(finding: Row) -> tuple[Any, ...]:
    kind = _ORDER.index(finding["kind"]) if finding["kind"] in _ORDER else 0
    return not (finding["hosts"] or finding["gpus"]), kind, -finding["confidence"]


def _finding(finding: Row) -> str:
    parts = [finding["summary"], *finding["evidence"][:_MAX_EVIDENCE]]
    if finding["start"] and finding["kind"] == "gpu_fault":
        parts.insert(1, f"It began at {finding['start'][:19]}Z.")
    if finding["cost_gpu_hours"] is not None:
        parts.append(f"It cost {number(finding['cost_gpu_hours'])} GPU-hours.")
    return " ".join([*parts, f"[{finding['finding_id']}]"])


def _checks(checks: list[Row]) -> str:
    verdicts = Counter(check["verdict"] for check in checks)
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
    text = f"{counted(len(checks), 'run')}: {counts}."
    if len(checks) == 1 and checks[0]["bus_gb_per_s"]:
        text += f" {checks[0]['bus_gb_per_s']:,.1f} GB/s of bus bandwidth at the largest size."
    if unclear := next((c for c in checks if c["verdict"] in ("incomplete", "warned")), None):
        text += f" {unclear['path'].rpartition('/')[2]}: {unclear['detail'] or 'no test ran.'}"
    if verdicts["passed"] and not any(c["of_peers"] or c["of_history"] for c in checks):
        text += " Speed was not compared: there are too few like runs."
    return text


def _reliability(fleet: Row) -> str:
    def interval(name: str) -> str:
        low, high = fleet[f"{name}_low"], fleet[f"{name}_high"]
        return "" if high is None else f" (95%: {number(low)} to {number(high)})"

    name = " at ".join(filter(None, (fleet["cluster"], fleet["provider"])))
    text = (
        f"{name}{': ' if name else ''}{counted(fleet['failures'], 'failure')} in "
        f"{number(fleet['node_days'])} node-days on {counted(fleet['nodes'], 'node')}, so one for "
        f"each node every {number(fleet['mtbf_h'])} h{interval('mtbf_h')}."
    )
    if fleet["repairs"]:
        text += f" Median repair {number(fleet['median_repair_h'])} h{interval('median_repair_h')}."
    return " ".join([text, *fleet["notes"]])
