"""`flopledger demo`."""

import tempfile
from copy import copy
from typing import Any

import click

from flopledger.app.cli.serve import ROLES, serve, service_settings

_FLAGS_OF_SERVE = (
    *("listen", "otlp_http_port", "otlp_grpc_port", "sql_port", "dashboard_port", "public_url"),
    *("analysis_interval_s", "write_token", "read_token", "webhook", "webhook_secret"),
)
_INTERVAL_S = 5


def _own(parameter: click.Parameter) -> click.Parameter:
    """Neither the settings file nor the environment may send simulated alerts to a real pager."""
    twin = copy(parameter)
    if twin.name in ("webhook", "webhook_secret"):
        twin.envvar = None
    if twin.name == "analysis_interval_s":
        twin.default = _INTERVAL_S
    return twin


@click.command(
    short_help="Serve a simulated cluster, to look around.",
    params=[_own(one) for one in serve.params if one.name in _FLAGS_OF_SERVE],
)
@click.option("--store", metavar="DIR|URL", help="An empty store. [default: a temporary one]")
def demo(store: str | None, **flags: Any) -> None:
    """Serve a simulated cluster: a week on two providers, and running jobs with faults."""
    from flopledger.app import demo as showing

    usual = {one.name: one.to_info_dict()["default"] for one in serve.params if one.expose_value}
    with tempfile.TemporaryDirectory(prefix="flopledger-demo-") as folder:
        fixed = {"store": store or folder, "roles": frozenset(ROLES), "worker": (0, 1)}
        showing.demo(service_settings(usual | fixed | flags))
