"""Flags that several commands share. Nothing heavy is imported here, so that --help is quick."""

import difflib
import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import click

from flopledger.app.cli.settings import section
from flopledger.core.errors import ArchitectureError, InputError, ModelError
from flopledger.core.gpus import custom_gpus
from flopledger.core.models import PRESETS, find_preset, from_hugging_face
from flopledger.core.options import (
    ATTENTION_RULES,
    DATE_ORDERS,
    DECIMAL_MARKS,
    LORA_TARGETS,
    PRECISIONS,
    RECOMPUTE_RULES,
    Options,
)

F = TypeVar("F", bound=Callable[..., Any])

_MAX_CONFIG_CHARACTERS = 10_000_000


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


class _Amount(click.ParamType[float]):
    """A positive number, written as 8.03e9 or 8.03B."""

    name = "number"
    _SUFFIXES = (("K", "e3"), ("M", "e6"), ("B", "e9"), ("G", "e9"), ("T", "e12"))

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        text = str(value).strip().upper()
        text = next((text[:-1] + e for s, e in self._SUFFIXES if text.endswith(s)), text)
        try:
            amount = float(text)
        except ValueError:
            amount = math.nan
        if not 1e-9 <= amount <= 1e18:
            self.fail(
                f"{value!r} is not a positive number such as 8000, 8.03e9 or 8.03B", param, ctx
            )
        return amount


def _lengths(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[int, ...] | None:
    if text is None:
        return None
    # A settings file may give a list.
    items = text.strip("[] ").split(",")
    if not all(re.fullmatch(r"\s*[1-9][0-9]{0,9}\s*", item) for item in items):
        raise click.BadParameter(f"{text!r:.60} is not a list of lengths such as 512,2048,1536")
    return tuple(map(int, items))


AMOUNT = _Amount()
_COUNT = click.IntRange(1, 2**31)
_MFU_FLAGS = (
    click.option("--gpu", metavar="NAME", help="The GPU's model, such as H100 or GB200."),
    click.option("--gpus", type=_COUNT, metavar="N", help="The number of GPUs."),
    click.option(
        "--model",
        metavar="PRESET|FILE",
        help="A Hugging Face config.json, or a preset such as llama-3.1-8b (see `mfu --list`).",
    ),
    click.option(
        "--params",
        type=AMOUNT,
        metavar="N",
        help="The parameters that one token passes through, such as 8.03B, for any other model.",
    ),
    click.option(
        "--flops-per-token",
        type=AMOUNT,
        metavar="X",
        help="Model FLOPs of one token, forward and backward, in place of any count.",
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
        "--packed-lengths",
        callback=_lengths,
        metavar="A,B,C",
        help="Typical lengths of the documents in a sequence, when attention stops at their ends.",
    ),
    click.option(
        "--recompute",
        type=click.Choice(RECOMPUTE_RULES, case_sensitive=False),
        help="What runs forward twice, for HFU: every layer, or (selective) attention's scores.",
    ),
    click.option(
        "--mtp",
        type=click.IntRange(0, 1000),
        metavar="N",
        help="Multi-token prediction modules that were trained. [default: the model's]",
    ),
    click.option("--lora/--no-lora", default=None, help="The model's own weights are frozen."),
    click.option(
        "--lora-rank", type=_COUNT, metavar="N", help="The adapters' rank; implies --lora."
    ),
    click.option(
        "--lora-targets",
        type=click.Choice(LORA_TARGETS, case_sensitive=False),
        help="Which matrices of a layer have adapters. [default: attention]",
    ),
    click.option(
        "--peak-tflops",
        type=click.FloatRange(0.001),
        callback=_finite,
        metavar="X",
        help="One GPU's dense peak, in place of the catalogue's.",
    ),
)
_JOB_FLAGS = (
    click.option("--job", metavar="ID", help="Treat all inputs as one job of this name."),
    *_MFU_FLAGS,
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
    click.option(
        "--date-order",
        type=click.Choice(DATE_ORDERS),
        help="Whether 01/05/2026 puts the day or the month first.",
    ),
    click.option(
        "--decimal-mark",
        type=click.Choice(DECIMAL_MARKS),
        help="The decimal mark of a table whose numbers, such as 1,234, do not show it.",
    ),
)


def job_flags(command: F) -> F:
    for flag in reversed(_JOB_FLAGS):
        command = flag(command)
    return command


def mfu_flags(command: F) -> F:
    """Those of `job_flags` that bear on MFU."""
    for flag in reversed(_MFU_FLAGS):
        command = flag(command)
    return command


def options_from(flags: dict[str, Any]) -> Options:
    return Options(**flags, model_config=_model_config(flags["model"]), custom_gpus=_custom_gpus())


def _model_config(model: str | None) -> str | None:
    """None for a preset. A file outranks a preset of its name, as a checkpoint's folder may be."""
    if model is None:
        return None
    path = Path(model)
    try:
        with (path / "config.json" if path.is_dir() else path).open(encoding="utf-8-sig") as file:
            config = file.read(_MAX_CONFIG_CHARACTERS)
            if file.read(1):
                raise ModelError("the file is too large to be a config.json")
        from_hugging_face(config)
    except OSError as error:
        if find_preset(model):
            return None
        close = difflib.get_close_matches(model.lower(), [preset.name for preset in PRESETS])
        hint = f"the nearest are {', '.join(close)}" if close else "see `flopledger mfu --list`"
        reason = f"{model!r} is not a preset ({hint}), and as a file: {error.strerror}"
        raise click.BadParameter(reason, param_hint="--model") from None
    except ArchitectureError as error:
        reason = f"{model}: {error}; pass --flops-per-token or --params in its place"
        raise click.BadParameter(reason, param_hint="--model") from None
    except (ModelError, UnicodeError) as error:
        raise click.BadParameter(f"{model}: {error}", param_hint="--model") from None
    return config


def _custom_gpus() -> str | None:
    if not click.get_current_context(silent=True) or not (tables := section("custom_gpu")):
        return None
    text = json.dumps(tables, sort_keys=True, default=str)
    try:
        custom_gpus(text)
    except InputError as error:
        raise click.BadParameter(str(error), param_hint="--config") from None
    return text
