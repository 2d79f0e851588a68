"""The `flopledger` command. A subcommand imports its work only when run, so --help is quick."""

from typing import Any

import click

from flopledger.app.cli import (
    agent,
    alerts,
    annotate,
    backup,
    compare,
    demo,
    doctor,
    env,
    files,
    mfu,
    serve,
    simulate,
    sql,
)
from flopledger.core.errors import FlopledgerError
from flopledger.dashboards.wording import printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FlopledgerError as error:
            raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="flopledger", prog_name="flopledger")
def main() -> None:
    """Where a training job's GPU-hours went, which rank lost them, and what that cost.

    Start with `flopledger report FOLDER` on a run's logs, or with `flopledger demo`.
    """


main.add_command(files.report)
main.add_command(files.import_)
main.add_command(annotate.annotate)
main.add_command(mfu.mfu)
main.add_command(compare.compare)
main.add_command(sql.sql)
main.add_command(env.env)
main.add_command(serve.serve)
main.add_command(demo.demo)
main.add_command(doctor.doctor)
main.add_command(backup.backup)
main.add_command(backup.restore)
main.add_command(agent.agent)
main.add_command(alerts.alerts)
main.add_command(simulate.simulate)
