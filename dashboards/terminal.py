"""The text report: the conclusion first, then what it rests on."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from flopledger.core.frames import S_PER_HOUR
from flopledger.core.results import Entry
from flopledger.dashboards.document import Document
from flopledger.dashboards.wording import UNKNOWN, counted, number, percent, printable

Row = dict[str, Any]

_LABEL_WIDTH = 11
_BAR_WIDTH = 30
_BAR_EIGHTHS = " ▏▎▍▌▋▊▉█"
_MAX_LISTED = 10
_MAX_FINDINGS = 3
_COLUMNS = (("gpu_hours", number), ("goodput", percent), ("mfu", percent))


def render(document: Document, *, width: int, every_job: bool = False) -> str:
    jobs = sorted(document["jobs"], key=_attention)
    formats = {one["path"]: one["format"] for one in document["inputs"]}
    blocks = []
    if len(jobs) > 1:
        blocks.append(_job_table(jobs, width, every_job))
    blocks += [_job(job, formats, width) for job in (jobs if every_job else jobs[:1])]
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


def _field(label: str, text: str, width: int) -> list[str]:
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=label.ljust(_LABEL_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _job(job: Row, formats: dict[str, str], width: int) -> Iterator[str]:
    yield from _field("Job", _heading(job), width)
    yield from _field("Verdict", job["verdict"], width)
    if losses := _losses(job)[:3]:
        text = ", ".join(f"{entry} {number(hours)}" for entry, hours in losses) + " GPU-hours"
        if job["cost"] and job["gpu_hours"]:
            lost = sum(hours for _, hours in _losses(job)) / job["gpu_hours"]
            text += f"; all losses cost {job['cost'] * lost:,.2f} of {job['cost']:,.2f}"
        yield from _field("Losses", text, width)
    yield from _field("Next step", job["next_step"], width)
    yield ""
    if job["coverage"]:
        yield from _bars(job, width)
    yield from _field("Goodput", _goodput(job), width)
    yield from _field("MFU", _mfu(job), width)
    if job["steps"]:
        yield from _field("Steps", _steps(job), width)
    if job["collectives"] is not None:
        yield from _field("NCCL", _collectives(job), width)
    for finding in job["findings"][:_MAX_FINDINGS]:
        yield from _field(finding["kind"], _finding(finding, job["verdict"]), width)
    if more := job["findings"][_MAX_FINDINGS:]:
        yield from _field("", f"{counted(len(more), 'more finding')} in --json.", width)
    yield ""
    for at, note in enumerate(job["notes"]):
        yield from _field("" if at else "Notes", note, width)
    yield from _field("Read", _inputs(job["inputs"], formats), width)
    for at, wanted in enumerate(job["missing_inputs"][:2]):
        yield from _field("" if at else "Would help", wanted, width)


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
        yield f"{label:{_LABEL_WIDTH}}{entry:11}{bar} {seconds / total_s:6.1%} {hours:>9} GPU-h"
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
    rate = f"{job['tflops_per_gpu']:,.1f} TFLOP/s a GPU"
    attention = "no" if job["attention"] == "none" else job["attention"]
    rule = f"{job['flops_per_token'] / 1e9:,.4g} GFLOPs a token from {job['model']}"
    rule += f", {attention} attention, no recomputation."
    if job["mfu"] is None:
        return f"{UNKNOWN}; {rate}. {rule}"
    precision = f"{job['precision'].upper()} " if job["precision"] else ""
    peak = (
        f"a dense {precision}peak of {job['peak_tflops']:,g}"
        + " (assumed)" * job["precision_assumed"]
    )
    billed = (
        f"; {percent(job['effective_mfu'])} over the whole bill"
        if job["effective_mfu"] is not None
        else ""
    )
    return f"{percent(job['mfu'])}: {rate} against {peak}{billed}. {rule}"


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


def _finding(finding: Row, verdict: str) -> str:
    parts = [] if finding["summary"] in verdict else [finding["summary"]]
    parts += finding["evidence"][:3]
    if finding["kind"] == "hang" and finding["hosts"]:
        parts.append(f"On {', '.join(finding['hosts'][:_MAX_LISTED])}.")
    if finding["cost_gpu_hours"] is not None:
        parts.append(f"It cost {number(finding['cost_gpu_hours'])} GPU-hours.")
    return " ".join(parts)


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


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> Iterator[str]:
    """The first `left` columns hold text, and the rest numbers."""
    lines = [[printable(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(
            cell.ljust(w) if at < left else cell.rjust(w)
            for at, (cell, w) in enumerate(zip(line, widths, strict=True))
        )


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
    yield from _table(("Job", "State", "GPUs", "GPU-hours", "Goodput", "MFU", "Files"), rows, 2)
    if not every_job:
        yield "The first is shown below; --all shows every job."


def _gpu_table(gpus: list[Row], every_gpu: bool, *, has_jobs: bool) -> Iterator[str]:
    reason = "" if has_jobs else "; samples with no span of time make no job"
    yield counted(len(gpus), "GPU") + reason
    shown = gpus if every_gpu else gpus[: 2 * _MAX_LISTED]
    rows = [
        (
            gpu["host"] or "-",
            "-" if gpu["index"] is None else str(gpu["index"]),
            gpu["model"] or "-",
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
    yield from _table(("Host", "GPU", "Model", "Util", "Tensor", "Watts", "MHz", "Xids"), rows, 3)
    if len(shown) < len(gpus):
        yield f"and {len(gpus) - len(shown):,} more; --all shows every GPU."
