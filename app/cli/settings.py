"""Settings from one TOML file, the environment and flags. The later of these wins.

A key is a flag's name, as in `price = 2.5`. At the top of the file it serves every command that
has that flag, and under `[serve]` only that command. Lists of tables are left to `section`.
"""

import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

SECTIONS: tuple[str, ...] = ("alert_receiver", "alert_rule", "custom_gpu", "log_pattern")
"""Names of the lists of tables, written `[[name]]`, that a file may hold."""
_FILE_KEY = "flopledger.settings"


def section(name: str) -> list[dict[str, Any]]:
    """The `[[name]]` tables of the running command's file."""
    return list(click.get_current_context().meta.get(_FILE_KEY, {}).get(name, []))


def of_command(name: str) -> dict[str, Any]:
    """The `[name]` table of the running command's file, for a command that acts for another."""
    table = click.get_current_context().meta.get(_FILE_KEY, {}).get(name, {})
    return {key.replace("-", "_"): value for key, value in table.items()}


def _default_file() -> Path | None:
    config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    path = Path(config_home) / "flopledger.toml"
    return path if path.is_file() else None


def _flags(command: click.Command) -> dict[str, str]:
    """Each flag as a file spells it, and its parameter's name."""
    return {
        spelling[2:].replace("-", "_"): parameter.name or ""
        for parameter in command.params
        for spelling in parameter.opts
        if spelling.startswith("--") and spelling != "--config"
    }


def _load(context: click.Context, parameter: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    try:
        file = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"{path}: {error}") from None
    root = context.find_root().command
    commands = root.commands if isinstance(root, click.Group) else {}
    shared: dict[str, Any] = {}
    for key, value in file.items():
        if key in SECTIONS and isinstance(value, list) and all(isinstance(v, dict) for v in value):
            continue
        if key in SECTIONS:
            raise click.BadParameter(f"{path}: write [[{key}]], with two brackets, above each one")
        if key in commands and isinstance(value, dict):
            _check(path, {f"{key}.{k}": k for k in value}, set(_flags(commands[key])))
        else:
            _check(path, {key: key}, {flag for one in commands.values() for flag in _flags(one)})
            shared[key] = value
    own = file.get(context.command.name or "")
    values = shared | (own if isinstance(own, dict) else {})
    flags = _flags(context.command)
    spelled = ((key.replace("-", "_"), value) for key, value in values.items())
    context.default_map = {flags[key]: value for key, value in spelled if key in flags}
    context.meta[_FILE_KEY] = file


def _check(path: Path, keys: dict[str, str], known: set[str]) -> None:
    for shown, key in keys.items():
        if key.replace("-", "_") not in known:
            raise click.BadParameter(f"{path}: there is no setting {shown!r}")


config_flag = click.option(
    "--config",
    type=click.Path(path_type=Path),
    envvar="FLOPLEDGER_CONFIG",
    default=_default_file,
    is_eager=True,
    expose_value=False,
    callback=_load,
    metavar="FILE",
    help="A TOML file of settings. [default: $FLOPLEDGER_CONFIG, or ~/.config/flopledger.toml]",
)


def setting(flag: str, **attributes: Any) -> Callable[[F], F]:
    """A flag that can also be set in the environment, as FLOPLEDGER_ and its name."""
    variable = "FLOPLEDGER_" + flag.partition("/")[0][2:].replace("-", "_").upper()
    return click.option(flag, envvar=variable, **{"show_default": True, **attributes})
