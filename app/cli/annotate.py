"""`flopledger annotate`."""

from typing import Any

import click
from click.core import ParameterSource

from flopledger.app.cli.flags import mfu_flags, options_from, store_flag
from flopledger.app.cli.settings import config_flag

_MAX_NAME_CHARS = 200


def _name(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    if not 0 < len(text.strip()) <= _MAX_NAME_CHARS or not text.isprintable():
        raise click.BadParameter(f"give 1 to {_MAX_NAME_CHARS} printable characters")
    return text.strip()


@click.command(short_help="Add a run, model or provider to stored jobs.")
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@click.option("--run", callback=_name, metavar="ID", help="Jobs with the same run become one job.")
@click.option("--provider", callback=_name, metavar="NAME", help="Who supplies the GPUs.")
@click.option("--team", callback=_name, metavar="NAME", help="The team that pays.")
@click.option("--user", callback=_name, metavar="NAME", help="Who submitted the job.")
@click.option(
    "--total-steps",
    type=click.IntRange(1, 2**40),
    metavar="N",
    help="The step at which training stops, for the finish time.",
)
@mfu_flags
@click.option("--clear", is_flag=True, help="First forget what was said of these jobs before.")
@store_flag
@config_flag
@click.pass_context
def annotate(
    context: click.Context, /, jobs: tuple[str, ...], clear: bool, store: str, **flags: Any
) -> None:
    """Say afterwards what stored jobs were: their run, model, provider and more.

    It outranks what the inputs say, and adds to earlier annotations.
    """
    # A default from the settings file says nothing about these jobs in particular.
    typed = {
        name: value if context.get_parameter_source(name) is ParameterSource.COMMANDLINE else None
        for name, value in flags.items()
    }
    if not clear and all(value is None for value in typed.values()):
        raise click.UsageError("give something to set, such as --run, --model or --provider")
    from flopledger.app.annotating import annotate_jobs

    annotate_jobs(store, jobs, options_from(typed), clear=clear)
