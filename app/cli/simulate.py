"""`flopledger simulate`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from flopledger.app.cli.flags import AMOUNT
from flopledger.simulator.kinds import KINDS

_COUNT = click.IntRange(1)
_SHARE = click.FloatRange(0, 1, max_open=True)
_KINDS = "\n".join(f"{name:19}{kind.size:<6g}{kind.meaning}" for name, kind in KINDS.items())
_OF_ONE_JOB = "layout steps step_s hardware faults checkpoint_every traced noise"
_FLAGS_NOT_TAKEN = {"job": "days", "fleet": _OF_ONE_JOB, "showcase": f"{_OF_ONE_JOB} days gpus"}


@click.command(
    short_help="Make logs and telemetry with planted faults.",
    epilog=f"\b\nKinds of fault, with the default size and what it means:\n{_KINDS}",
)
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option("--endpoint", metavar="URL", help="Send OTLP/HTTP there, in place of FOLDER.")
@click.option(
    "--scenario",
    type=click.Choice(list(_FLAGS_NOT_TAKEN)),
    default="job",
    show_default=True,
    help="One job; days of a fleet; or running jobs, each with a different fault.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="The same seed gives the same files.",
)
@click.option(
    "--gpus",
    type=click.IntRange(8, 16_384),
    help="The number of GPUs. [default: 64; a fleet has 4096]",
)
@click.option(
    "--days", type=AMOUNT, default=7, show_default=True, help="The length of a fleet's history."
)
@click.option(
    "--layout",
    default="tp",
    show_default=True,
    help="A name such as fsdp, tp_pp or ep, or sizes such as tensor=8,pipeline=4,microbatches=16.",
)
@click.option(
    "--steps", type=click.IntRange(0), default=40, show_default=True, help="The job's steps."
)
@click.option(
    "--step-s", type=AMOUNT, default=4, show_default=True, help="Seconds a step, roughly."
)
@click.option(
    "--hardware",
    type=click.Choice(["h100", "gb200"]),
    default="h100",
    show_default=True,
    help="NVLink domains have 8 GPUs on h100, and 64 on gb200.",
)
@click.option(
    "--fault",
    "faults",
    multiple=True,
    metavar="KIND[:KEY=VALUE,...]",
    help="Plant one; repeatable. The keys are size, rank, step, last_step, scope and attempt.",
)
@click.option("--checkpoint-every", type=_COUNT, metavar="STEPS", help="Save this often.")
@click.option("--traced", metavar="FIRST:LAST", help="The steps with collectives. [default: all]")
@click.option(
    "--noise", type=click.FloatRange(0, 10), default=1, help="Multiply the measured noise by this."
)
@click.option("--formats", metavar="NAME,...", help="Write only these; see docs/simulator.md.")
@click.option("--lost", "lost_share", type=_SHARE, help="The share of Inspector records lost.")
@click.option("--skew-s", type=click.FloatRange(0, 3600), help="How far hosts' clocks are off.")
@click.option(
    "--nccl",
    type=click.Choice(["2.30", "2.28"]),
    help="The NCCL release whose Inspector is imitated.",
)
@click.option(
    "--verbose-records",
    "verbose",
    is_flag=True,
    default=None,
    help="Write the Inspector's verbose records.",
)
@click.option("--scrape-s", type=_COUNT, help="Seconds between scrapes of GPU counters.")
@click.option("--log-every", type=_COUNT, metavar="STEPS", help="Log a step this often.")
@click.option("--real-time", is_flag=True, help="Begin now, and write each record when it is due.")
@click.option(
    "--truth",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write what was planted, and each job's true ledger, to this JSON file.",
)
@click.pass_context
def simulate(context: click.Context, /, **flags: Any) -> None:
    """Simulate a cluster with planted faults, into FOLDER or a running service.

    \b
    flopledger simulate out --gpus 256 --layout tp_pp --fault slow_rank:size=0.1
    flopledger simulate --scenario fleet --endpoint http://localhost:4318
    """
    if (flags["folder"] is None) == (flags["endpoint"] is None):
        raise click.UsageError("pass a FOLDER or --endpoint, and not both")
    for parameter in context.command.params:
        typed = context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE
        if typed and parameter.name in _FLAGS_NOT_TAKEN[flags["scenario"]].split():
            raise click.UsageError(f"--scenario {flags['scenario']} takes no {parameter.opts[0]}")
    from flopledger.app import simulating

    simulating.run(flags)
