"""`simulate`: from flags to a history, and from there to a folder or a service."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import click
import orjson
from tqdm import tqdm

from flopledger.app.progress import QUIET_FOR_S
from flopledger.core.errors import FlopledgerError
from flopledger.dashboards.wording import counted, printable
from flopledger.simulator import truth
from flopledger.simulator.cluster import HARDWARE
from flopledger.simulator.faults import FATAL, Fault
from flopledger.simulator.files import FolderWriter
from flopledger.simulator.fleet import DAY_S, SPARSE, fleet
from flopledger.simulator.formats.megatron_log import stamp
from flopledger.simulator.history import History, Records
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.otlp import Collectors
from flopledger.simulator.recording import Recording
from flopledger.simulator.scenarios import LAYOUTS, sized
from flopledger.simulator.sending import Sender, spans
from flopledger.simulator.showcase import LIVE, showcase

Flags = Mapping[str, Any]
_SPAN_S = 6 * 3600
_TICK_S = 2
_Keys = dict[str, Callable[[str], Any]]
_FAULT_KEYS: _Keys = {
    "size": float,
    **dict.fromkeys(("rank", "step", "last_step", "attempt"), int),
    "scope": str,
}
_LAYOUT_KEYS: _Keys = {
    **dict.fromkeys(("tensor", "pipeline", "context", "expert", "microbatches", "blocks"), int),
    "sharding": str,
    **dict.fromkeys(("sequence_parallel", "tied_embeddings"), click.BOOL),
}
_INCIDENTS_SHOWN = 20
_NAMES_SHOWN = 4


def run(flags: Flags) -> None:
    folder, truth_file = flags["folder"], flags["truth"]
    if folder and folder.exists() and any(folder.iterdir()):
        raise click.UsageError(
            f"{folder} is not empty, and a report would mix its files with these"
        )
    if folder and truth_file and truth_file.resolve().is_relative_to(folder.resolve()):
        raise click.UsageError("keep --truth outside FOLDER, which holds only what a report reads")
    if flags["endpoint"] and not flags["endpoint"].startswith(("http://", "https://")):
        raise click.UsageError("--endpoint is a URL, such as http://localhost:4318")
    try:
        recording = _recording(flags)
        history = _history(flags)
    except ValueError as error:
        raise click.UsageError(printable(str(error))) from None
    try:
        if truth_file:
            document = truth.document(history)
            truth_file.write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2))
        _describe(history)
        if folder:
            writer = FolderWriter(Records(history, recording), folder)
            _play(history, writer.write, flags["real_time"])
        else:
            _send(history, recording, flags["endpoint"], flags["real_time"])
    except OSError as error:
        raise FlopledgerError(str(error)) from None


def _recording(flags: Flags) -> Recording:
    usual = {"job": Recording(), "fleet": SPARSE, "showcase": LIVE}[flags["scenario"]]
    given = {f.name: flags[f.name] for f in fields(Recording) if flags.get(f.name) is not None}
    if "formats" in given:
        given["formats"] = tuple(given["formats"].split(","))
    return replace(usual, **given)


def _history(flags: Flags) -> History:
    """Files have fixed dates, so that a seed always gives the same. A service gets recent ones."""
    is_live = flags["real_time"]
    now_s = math.floor(time.time()) if is_live or flags["endpoint"] else Job().submit_s
    if flags["scenario"] == "showcase":
        history = showcase(now_s, flags["seed"])
        return history if is_live else replace(history, end_s=now_s)
    if flags["scenario"] == "fleet":
        ahead_s = flags["days"] * DAY_S if is_live else 0.0
        return fleet(flags["seed"], flags["gpus"] or 4096, flags["days"], now_s + ahead_s)
    job = replace(_job(flags), submit_s=now_s)
    if is_live:
        job = replace(job, queue_s=0, startup_s=10)
    elif flags["endpoint"]:
        length_s = History.of(simulate(job)).end_s - now_s
        job = replace(job, submit_s=now_s - length_s)
    return History.of(simulate(job))


def _job(flags: Flags) -> Job:
    steps = flags["steps"]
    traced = None
    if flags["traced"]:
        first, _, last = flags["traced"].partition(":")
        if not (first.isdecimal() and last.isdecimal() and int(first) <= min(int(last), steps)):
            raise ValueError(f"--traced is {flags['traced']!r}, not steps such as 1:{steps}")
        traced = (range(int(first), int(last) + 1),)
    return Job(
        layout=sized(_layout(flags["layout"]), flags["gpus"] or 64),
        steps=steps,
        faults=tuple(_fault(text, steps) for text in flags["faults"]),
        seed=flags["seed"],
        hardware=HARDWARE[flags["hardware"]],
        step_s=flags["step_s"],
        noise=flags["noise"],
        traced=traced,
        checkpoint_every=flags["checkpoint_every"],
        job_id=1000 + flags["seed"],
    )


def _layout(text: str) -> Layout:
    if "=" not in text:
        if text not in LAYOUTS:
            raise ValueError(f"--layout is {text!r}, not sizes or one of {', '.join(LAYOUTS)}")
        return LAYOUTS[text]
    values = _pairs("--layout", text, _LAYOUT_KEYS)
    return Layout(data=values.get("expert", 1), **values)


def _fault(text: str, steps: int) -> Fault:
    kind, _, rest = text.partition(":")
    # From the first step, these would leave nothing to see before them.
    is_a_change = kind in (*FATAL, "diverged", "slowdown", "telemetry_gap")
    values = _pairs("--fault", rest, _FAULT_KEYS)
    values.setdefault("step", steps // 2 + 1 if is_a_change else 1)
    return Fault(kind, **values)


def _pairs(flag: str, text: str, keys: _Keys) -> dict[str, Any]:
    values = {}
    for key, _, value in (pair.partition("=") for pair in text.split(",") if pair):
        if key not in keys:
            raise ValueError(f"{flag} has {key!r}, which is not one of {', '.join(keys)}")
        try:
            values[key] = keys[key](value)
        except (ValueError, click.BadParameter):
            raise ValueError(f"{flag} has {key}={value!r}, which is no value for it") from None
    return values


def _describe(history: History) -> None:
    gpus = sum(scheduler.cluster.gpus for scheduler in history.schedulers)
    first, last = (
        stamp(time_s, "%Y-%m-%d %H:%M:%S") for time_s in (history.start_s, history.end_s)
    )
    click.echo(f"{counted(len(history.runs), 'job')} among {gpus:,} GPUs, {first} to {last} UTC.")
    incidents = truth.incidents_of(history)
    for one in incidents[:_INCIDENTS_SHOWN]:
        parts = [f"{stamp(one.start_s, '%m-%d %H:%M:%S')}  {one.kind} in job {one.job_id}"]
        for noun, names in (("rank", one.ranks), ("host", one.hosts)):
            if len(names) > _NAMES_SHOWN:
                parts.append(counted(len(names), noun))
            elif names:
                parts.append(f"{noun} {' '.join(map(str, names))}")
        parts += [f"slowdown {one.slowdown:.3f}"] if one.slowdown else []
        click.echo(", ".join(parts))
    if more := len(incidents[_INCIDENTS_SHOWN:]):
        click.echo(f"and {more:,} more, which --truth lists")


def _send(history: History, recording: Recording, endpoint: str, real_time: bool) -> None:
    collectors = Collectors(history, recording)
    sender = Sender(endpoint, os.environ.get("FLOPLEDGER_WRITE_TOKEN"))
    _play(history, lambda *span: sender.send(collectors.requests(*span)), real_time)
    for reason, count in sender.refused.most_common(_NAMES_SHOWN):
        click.echo(printable(f"warning: {counted(count, 'record')} refused: {reason}"), err=True)


def _play(history: History, deliver: Callable[[float, float], None], real_time: bool) -> None:
    bar = "{l_bar}{bar}| {elapsed}<{remaining}"
    length_s = math.ceil(history.end_s - history.start_s)
    with tqdm(total=length_s, bar_format=bar, delay=QUIET_FOR_S, leave=False, disable=None) as done:
        for span in spans(history.start_s, history.end_s, _SPAN_S, _TICK_S if real_time else None):
            deliver(*span)
            done.update(int(span[1] - history.start_s) - done.n)
