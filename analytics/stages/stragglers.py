"""Find the stragglers in a job's traces, and the delays that the ledger books for them."""

from flopledger.analytics.stages.case import Case


def find_stragglers(case: Case) -> None:
    notes = []
    for launch in case.telemetry.launches:
        found = case.telemetry.slow_ranks(launch, max(case.gpus or 0, launch.ranks))
        case.findings += found.findings
        case.delays += found.delays
        notes += found.notes
    blamed = any(finding.kind == "slow_rank" for finding in case.findings)
    case.notes += [] if blamed else notes
    spans = [launch.span_us for launch in case.telemetry.launches if launch.span_us]
    traced_us = sum(end - start for start, end in spans)
    if 0 < (delay_us := sum(delay.delay_us for delay in case.delays)) < traced_us:
        case.row["slowdown"] = traced_us / (traced_us - delay_us)
