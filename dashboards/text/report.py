"""The text report: the conclusion first, then what it rests on."""

from collections import Counter
from collections.abc import Iterator, Sequence

from flopledger.core.frames import S_PER_HOUR
from flopledger.core.results import Entry
from flopledger.dashboards.blocks import Row
from flopledger.dashboards.document import Document
from flopledger.dashboards.text.attempts import attempt_lines, charges, finish
from flopledger.dashboards.text.calculation import against_peak, flops_rule
from flopledger.dashboards.text.health import health_lines
from flopledger.dashboards.wording import (
    LABEL_WIDTH,
    UNKNOWN,
    counted,
    field,
    number,
    percent,
    printable,
    table,
)

_BAR_WIDTH = 30
_BAR_EIGHTHS = " ▏▎▍▌▋▊▉█"
_MAX_LISTED = 10
_MAX_FINDINGS = 3
_MAX_EVIDENCE = 3
_COLUMNS = (("gpu_hours", number), ("goodput", percent), ("mfu", percent))


def render(document: Document, *, width: int, every_job: bool = False) -> str:
    jobs = sorted(document["jobs"], key=_attention)
    formats = {one["path"]: one["format"] for one in document["inputs"]}
    blocks = []
    if window := document.get("window"):
        edges = " ".join(f"{edge} {time}" for edge, time in window.items() if time)
        blocks.append(iter(field("Window", edges, width)))
    if len(jobs) > 1:
        blocks.append(_job_table(jobs, width, every_job))
    blocks += [
        _job(job, formats, width, in_full=every_job) for job in (jobs if every_job else jobs[:1])
    ]
    if health := list(health_lines(document, width, in_full=every_job)):
        blocks.append(iter(health))
    if document["gpus"] and (every_job or not jobs):
        blocks.append(_gpu_table(document["gpus"], every_job, has_jobs=bool(jobs)))
    if not blocks:
        blocks.append(iter(["The inputs hold no job and no GPU."]))
    return "\n\n".join("\n".join(printable(line).rstrip() for line in block) for block in blocks)


def _losses(job: Row) -> list[tuple[str, float]]:
    """In GPU-hours, largest first."""
    ledger = job["ledger"] or {}
    lost = [
        (e, s / S_PER_HOUR)
        for e, s in ledger.items()
        if s and e not in (Entry.PRODUCTIVE, Entry.UNKNOWN)
    ]
    return sorted(lost, key=lambda loss: -loss[1])


def _attention(job: Row) -> tuple[bool, float, float]:
    return not job["findings"], -sum(hours for _, hours in _losses(job)), -(job["gpu_hours"] or 0)


def _job(job: Row, formats: dict[str, str], width: int, *, in_full: bool) -> Iterator[str]:
    yield from field("Job", _heading(job), width)
    yield from field("Verdict", job["verdict"], width)
    if losses := _losses(job)[:3]:
        text = ", ".join(f"{entry} {number(hours)}" for entry, hours in losses) + " GPU-hours"
        if job["cost"]:
            text += f"; all losses cost {job['lost_cost']:,.2f} of {job['cost']:,.2f}"
        yield from field("Losses", text, width)
        yield from charges(job, width)
    yield from field("Next step", job["next_step"], width)
    yield ""
    if job["coverage"]:
        yield from _bars(job, width)
    yield from field("Goodput", _goodput(job), width)
    yield from field("MFU", _mfu(job), width)
    if job["hfu"] is not None:
        yield from field(
            "HFU", f"{percent(job['hfu'])} with {job['recompute']} recomputation", width
        )
    if job["trainer_mfu"] is not None or job["trainer_tflops_per_gpu"] is not None:
        yield from field("Trainer", _trainer(job), width)
    if job["steps"]:
        yield from field("Steps", _steps(job), width)
    yield from finish(job, width)
    yield from attempt_lines(job, width, in_full=in_full)
    if job["collectives"] is not None:
        yield from field("NCCL", _collectives(job), width)
    findings = job["findings"]
    # One that costs nothing is explained by another.
    shown = (
        findings if in_full else [f for f in findings if f["cost_gpu_hours"] != 0][:_MAX_FINDINGS]
    )
    for finding in shown:
        evidence = finding["evidence"][: None if in_full else max(_MAX_EVIDENCE // len(shown), 1)]
        yield from field(finding["kind"], _finding(finding, job["verdict"], evidence), width)
    if more := len(findings) - len(shown):
        yield from field(
            "", f"--all shows {counted(more, 'more finding')}, and all evidence.", width
        )
    yield ""
    for at, note in enumerate(job["notes"]):
        yield from field("" if at else "Notes", note, width)
    yield from field("Read", _inputs(job["inputs"], formats), width)
    for at, wanted in enumerate(job["missing_inputs"][:2]):
        yield from field("" if at else "Would help", wanted, width)


def _heading(job: Row) -> str:
    gpus = f"{UNKNOWN} GPUs" if job["gpus"] is None else counted(job["gpus"], "GPU")
    parts = [
        job["state"],
        gpus + (f" ({job['gpu_model']})" if job["gpu_model"] else ""),
        counted(job["attempts"], "attempt"),
        f"{number(job['gpu_hours'])} GPU-hours",
    ]
    return f"{job['job_id']}: {', '.join(filter(None, parts))}"


def _bars(job: Row, width: int) -> Iterator[str]:
    total_s = sum((job["ledger"] or {}).values())
    bar_width = min(_BAR_WIDTH, width - 45)
    label = "Ledger"
    for entry, seconds in (job["ledger"] or {}).items():
        if not seconds:
            continue
        full, part = divmod(max(round(seconds / total_s * bar_width * 8), 1), 8)
        bar = (_BAR_EIGHTHS[-1] * full + _BAR_EIGHTHS[part].strip()).ljust(bar_width)
        hours = number(seconds / S_PER_HOUR)
        yield f"{label:{LABEL_WIDTH}}{entry:11}{bar} {seconds / total_s:6.1%} {hours:>9} GPU-h"
        label = ""


def _goodput(job: Row) -> str:
    if job["goodput"] is None:
        text = f"{UNKNOWN}: no input shows what the GPUs were doing"
    else:
        text = f"{percent(job['goodput'])} from {job['goodput_source']}"
        text += f", coverage {percent(job['coverage'])}"
    others = {"scheduling goodput": job["scheduling_goodput"], "ETTR": job["ettr"]}
    return text + "".join(f"; {name} {percent(v)}" for name, v in others.items() if v is not None)


def _mfu(job: Row) -> str:
    if job["mfu_source"] == "counters":
        return f"about {percent(job['mfu'])}, from tensor activity"
    if job["tflops_per_gpu"] is None:
        return UNKNOWN + (": see the notes" if job["steps"] else ": no input has steps")
    billed = job["effective_mfu"]
    over_bill = "" if billed is None else f"; {percent(billed)} over the whole bill"
    return f"{against_peak(job)}{over_bill}. {flops_rule(job)}."


def _trainer(job: Row) -> str:
    figures = []
    if job["trainer_mfu"] is not None:
        figures.append(f"an MFU of {percent(job['trainer_mfu'])}")
    if job["trainer_tflops_per_gpu"] is not None:
        figures.append(f"{job['trainer_tflops_per_gpu']:,.1f} TFLOP/s a GPU")
    return f"By its own count, {' and '.join(figures)}. {job['trainer_difference'] or ''}"


def _steps(job: Row) -> str:
    parts = [f"{job['steps']:,} run"]
    if job["repeated_steps"]:
        parts.append(f"{job['repeated_steps']:,} of them redone")
    if job["median_step_s"] is not None:
        parts.append(f"median {job['median_step_s']:,.3f} s")
    if job["tokens_per_s"] is not None:
        parts.append(f"{job['tokens_per_s']:,.0f} tokens/s")
    if job["time_to_train_s"] is not None:
        parts.append(f"{job['time_to_train_s']:,.1f} s to train")
    return ", ".join(parts)


def _collectives(job: Row) -> str:
    text = f"{counted(job['collectives'], 'collective')} on {counted(job['ranks'], 'rank')}"
    if job["collective_coverage"] is not None:
        text += f", record coverage {percent(job['collective_coverage'])}"
    return text + (f", slowdown {job['slowdown']:.2f}×" if job["slowdown"] else "")


def _finding(finding: Row, verdict: str, evidence: list[str]) -> str:
    parts = [] if finding["summary"] in verdict else [finding["summary"]]
    parts += evidence
    if finding["kind"] == "hang" and finding["hosts"]:
        parts.append(f"On {', '.join(finding['hosts'][:_MAX_LISTED])}.")
    if finding["cost_gpu_hours"] is not None:
        parts.append(f"It cost {number(finding['cost_gpu_hours'])} GPU-hours.")
    return " ".join([*parts, f"[{finding['finding_id']}]"])


def _inputs(paths: Sequence[str], formats: dict[str, str]) -> str:
    """Which files were taken as this job."""
    kinds = [formats.get(path) for path in paths]
    counts = Counter(kinds)
    parts = (
        f"{path.rpartition('/')[2]} ({kind})"
        if counts[kind] <= 2
        else f"{counts[kind]:,} {kind} files"
        for path, kind in zip(paths, kinds, strict=True)
    )
    return ", ".join(dict.fromkeys(parts))


def _job_table(jobs: list[Row], width: int, every_job: bool) -> Iterator[str]:
    known = [job["gpu_hours"] for job in jobs if job["gpu_hours"] is not None]
    total = number(sum(known) if known else None)
    gap = f" in the {len(known):,} whose size is known" if 0 < len(known) < len(jobs) else ""
    yield f"{counted(len(jobs), 'job')}, {total} GPU-hours{gap}"
    room = max(width - 64, 20)
    rows = [
        (
            job["job_id"] if len(job["job_id"]) <= room else "…" + job["job_id"][1 - room :],
            job["state"] or "-",
            "-" if job["gpus"] is None else f"{job['gpus']:,}",
            *("-" if job[name] is None else show(job[name]) for name, show in _COLUMNS),
            f"{len(job['inputs']):,}",
        )
        for job in (jobs if every_job else jobs[:_MAX_LISTED])
    ]
    yield from table(("Job", "State", "GPUs", "GPU-hours", "Goodput", "MFU", "Files"), rows, 2)
    if not every_job:
        yield "The first is shown below; --all shows every job."


def _gpu_table(gpus: list[Row], every_gpu: bool, *, has_jobs: bool) -> Iterator[str]:
    reason = "" if has_jobs else "; a job needs utilisation or activity over a span of time"
    yield counted(len(gpus), "GPU") + reason
    shown = gpus if every_gpu else gpus[: 2 * _MAX_LISTED]
    rows = [
        (
            gpu["host"] or "-",
            "-" if gpu["index"] is None else str(gpu["index"]),
            gpu["model"] or ("-" if gpu["index"] is not None else gpu["gpu"]),
            *(
                "-" if gpu[name] is None else percent(gpu[name])
                for name in ("util", "tensor_active")
            ),
            *(
                "-" if gpu[name] is None else f"{gpu[name]:,.0f}"
                for name in ("power_w", "sm_clock_mhz")
            ),
            ",".join(map(str, gpu["xids"])) or "-",
        )
        for gpu in shown
    ]
    yield from table(("Host", "GPU", "Model", "Util", "Tensor", "Watts", "MHz", "Xids"), rows, 3)
    for note, count in Counter(note for gpu in gpus for note in gpu["notes"]).items():
        yield f"{counted(count, 'GPU')}: {note}"
    if len(shown) < len(gpus):
        yield f"and {len(gpus) - len(shown):,} more; --all shows every GPU."
