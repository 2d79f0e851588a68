"""The declared dependencies are those that the code imports."""

import ast
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT

LOADED_FOR_US = {"httptools": "uvicorn", "uvloop": "uvicorn", "tzdata": "zoneinfo"}
OWN = {"flopledger", "compression"}  # the last is standard from Python 3.14


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def imported(folders):
    """Each import from outside, as the dotted name of what it takes."""
    names = set()
    for path in (path for folder in folders for path in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.split(".")[0] not in sys.stdlib_module_names | OWN}


def modules_of(requirement):
    """By file, since several distributions share `google` and `opentelemetry`."""
    files = (Path(file) for file in distribution(requirement.name).files)
    return {
        ".".join((*file.parent.parts, file.name.split(".")[0])).removesuffix(".__init__")
        for file in files
        if file.suffix in (".py", ".so")
    }


def test_every_import_is_declared_and_every_dependency_is_imported():
    declared = project(ROOT)
    needed = map(Requirement, declared["project"]["dependencies"])
    providers = {
        canonicalize_name(one.name): modules_of(one)
        for one in needed
        if not one.marker or one.marker.evaluate()
    }
    folders = [ROOT / folder for folder in declared["tool"]["setuptools"]["package-dir"].values()]
    names = imported(folders) - ({"backports.zstd"} if sys.version_info >= (3, 14) else set())
    sources = {
        name: {
            one for one, modules in providers.items() if {name, name.rpartition(".")[0]} & modules
        }
        for name in names
    }
    assert [name for name, found in sources.items() if not found] == []
    assert providers.keys() - set().union(*sources.values()) == LOADED_FOR_US.keys()


@pytest.mark.parametrize("folder", [ROOT, ROOT / "sdk"], ids=["product", "sdk"])
def test_each_dependency_has_both_bounds(folder):
    for one in map(Requirement, project(folder)["project"]["dependencies"]):
        # Time zones' rules must stay current.
        wanted = {">="} if one.name == "tzdata" else {">=", "<"}
        assert {bound.operator for bound in one.specifier} == wanted, one
