"""`flopledger mfu`. It needs neither the store nor Polars."""

import json
from typing import Any

import click

from flopledger.app.cli.flags import AMOUNT, mfu_flags, options_from
from flopledger.app.cli.settings import config_flag
from flopledger.core.errors import ModelError
from flopledger.core.gpus import GPUS, custom_gpus
from flopledger.core.models import PRESETS
from flopledger.core.options import Options


@click.command(short_help="Compute MFU from a model and a rate of tokens.")
@click.option("--tokens-per-gpu-s", type=AMOUNT, metavar="X", help="Tokens a second on one GPU.")
@click.option(
    "--step-s",
    type=AMOUNT,
    metavar="X",
    help="Seconds a step, with --global-batch and --gpus, in place of a rate of tokens.",
)
@mfu_flags
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--list", "listing", is_flag=True, help="List the presets, and the GPUs' peaks.")
@config_flag
def mfu(
    tokens_per_gpu_s: float | None, step_s: float | None, as_json: bool, listing: bool, **flags: Any
) -> None:
    """Compute MFU from a model and a rate of tokens, and show the FLOPs term by term.

    \b
    flopledger mfu --model llama-3.1-8b --seq-len 8192 --gpu H100 --tokens-per-gpu-s 8000
    """
    from flopledger.analytics.mfu.calculator import calculate
    from flopledger.app.printing import text_width
    from flopledger.dashboards.text import calculation

    options = options_from(flags)
    width = text_width()
    if listing:
        presets = [preset.name for preset in PRESETS]
        gpus = [*custom_gpus(options.custom_gpus), *GPUS]
        document = {"models": presets, "gpus": [vars(gpu) for gpu in gpus]}
        text = calculation.catalogue(presets, gpus, width=width)
    else:
        if not (options.model or options.params or options.flops_per_token):
            raise click.UsageError("pass --model, --params or --flops-per-token")
        try:
            document = calculate(options, _rate(tokens_per_gpu_s, step_s, options))
        except ModelError as error:
            raise click.UsageError(str(error)) from None
        text = calculation.render(document, width=width)
    click.echo(json.dumps(document, indent=2) if as_json else text)


def _rate(tokens_per_gpu_s: float | None, step_s: float | None, options: Options) -> float | None:
    if step_s is None:
        return tokens_per_gpu_s
    if tokens_per_gpu_s is not None:
        raise click.UsageError("pass --tokens-per-gpu-s or --step-s, not both")
    if not (options.global_batch and options.seq_len and options.gpus):
        raise click.UsageError("--step-s needs --global-batch, --seq-len and --gpus")
    return options.global_batch * options.seq_len / options.gpus / step_s
