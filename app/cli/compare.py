"""`flopledger compare`."""

import math
from typing import Any

import click

from flopledger.app.cli.flags import job_flags, options_from, store_flag
from flopledger.app.cli.settings import config_flag


def _share(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise click.BadParameter(f"{text!r} is not a percentage such as 5 or 2.5%")
    return percent / 100


@click.command()
@click.argument("sets", nargs=-1, required=True, metavar="BASELINE [OTHER]...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--threshold",
    callback=_share,
    metavar="PERCENT",
    help="Exit with status 1 if a run is slower than the baseline by more than this.",
)
@job_flags
@store_flag
@config_flag
def compare(
    sets: tuple[str, ...], as_json: bool, threshold: float | None, store: str, **flags: Any
) -> None:
    """Compare runs, or sets of runs, with the first.

    Each is a file, a folder, or the store's job ids: `a,b` or a pattern such as 'sweep-*'. A
    lone folder or pattern is split into its runs.
    """
    options = options_from(flags)
    from flopledger.app import comparing

    comparing.compare_sets(sets, store, options, threshold, as_json=as_json)
