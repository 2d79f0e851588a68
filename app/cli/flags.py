"""Flags that several commands share. Nothing heavy is imported here, so that --help is quick."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import click

from flopledger.core.errors import ModelError
from flopledger.core.models import PRESETS, find_preset, from_hugging_face
from flopledger.core.options import ATTENTION_RULES, PRECISIONS, Options

F = TypeVar("F", bound=Callable[..., Any])


def _default_store() -> str:
    data_home = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return str(Path(data_home) / "flopledger")


store_flag = click.option(
    "--store",
    envvar="FLOPLEDGER_STORE",
    default=_default_store,
    metavar="DIR|URL",
    help="The store's folder, or a ClickHouse server's URL. "
    "[default: $FLOPLEDGER_STORE, or ~/.local/share/flopledger]",
)


def _zone(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        return name and ZoneInfo(name).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise click.BadParameter(f"{name!r} is not a time zone such as Europe/Zurich") from None


def _finite(
    context: click.Context, parameter: click.Parameter, value: float | None
) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number")
    return value


_COUNT = click.IntRange(1, 2**31)
_JOB_FLAGS = (
    click.option("--job", metavar="ID", help="Treat all inputs as one job of this name."),
    click.option("--gpu", metavar="NAME", help="The GPU's model, such as H100 or GB200."),
    click.option("--gpus", type=_COUNT, metavar="N", help="The number of GPUs."),
    click.option(
        "--model",
        metavar="PRESET|FILE",
        help=f"A Hugging Face config.json, or one of {', '.join(m.name for m in PRESETS)}.",
    ),
    click.option("--seq-len", type=_COUNT, metavar="N", help="Tokens in a sequence."),
    click.option(
        "--global-batch", type=_COUNT, metavar="N", help="Sequences in a step, over all GPUs."
    ),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS, case_sensitive=False),
        help="The precision whose peak MFU is measured against.",
    ),
    click.option(
        "--attention",
        type=click.Choice(ATTENTION_RULES, case_sensitive=False),
        help="How attention's FLOPs are counted. [default: causal]",
    ),
    click.option(
        "--peak-tflops",
        type=click.FloatRange(0, min_open=True),
        callback=_finite,
        metavar="X",
        help="One GPU's dense peak, in place of the catalogue's.",
    ),
    click.option(
        "--price",
        type=click.FloatRange(0),
        callback=_finite,
        metavar="X",
        help="The price of a GPU-hour.",
    ),
    click.option(
        "--tz",
        callback=_zone,
        metavar="ZONE",
        help="The zone of times that state none. [default: UTC]",
    ),
    click.option("--columns", metavar="A,B,C", help="The columns of a table that has no header."),
)


def job_flags(command: F) -> F:
    for flag in reversed(_JOB_FLAGS):
        command = flag(command)
    return command


def options_from(flags: dict[str, Any]) -> Options:
    model = flags["model"]
    if model is None or find_preset(model):
        return Options(**flags)
    path = Path(model)
    try:
        config = (path / "config.json" if path.is_dir() else path).read_text(encoding="utf-8-sig")
        from_hugging_face(config)
    except OSError as error:
        presets = ", ".join(preset.name for preset in PRESETS)
        reason = f"{model!r} is not a preset ({presets}), and as a file: {error.strerror}"
        raise click.BadParameter(reason, param_hint="--model") from None
    except (ModelError, UnicodeError) as error:
        raise click.BadParameter(f"{model}: {error}", param_hint="--model") from None
    return Options(**flags, model_config=config)
