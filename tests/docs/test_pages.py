"""What the manual names exists, and what exists is in the manual."""

import re
import runpy
import subprocess
from functools import cache

import click
import pytest

from flopledger.app.cli import main
from flopledger.core.results import FINDING_KINDS, Cause, Entry
from flopledger.ingest.formats import FORMATS
from flopledger.sql.limits import Limits

from manual_pages import PAGES, README, blocks, commands, prose
from support import ROOT

DOCS = ROOT / "docs"
_CITED = r"\w+/[\w-]+@[0-9a-f]{7}, \S+"  # a file of another project, after its commit
# Of Slurm, Docker, the trimmer, Megatron and the examples.
OTHERS_FLAGS = {"--comment", "--yaml", "--budget-mib", "--keep-days", "--manual-gc", "--profile"}
OTHERS_FLAGS |= {"--hang-at", "--ranks", "--scale", "--growth", "--past-hours", "--minutes"}


@cache
def sources():
    """The text of each file that is no page. An unpacked release has no git to list them."""
    tops = (path for path in ROOT.iterdir() if path.name[0] != "." and path.name != "build")
    paths = (path for top in tops for path in (top, *top.rglob("*")))
    suffixes = (".py", ".yaml", ".yml", ".service", ".sql")
    return {path: path.read_text() for path in paths if path.suffix in suffixes}


def every_command(command=main):
    yield command
    for one in getattr(command, "commands", {}).values():
        yield from every_command(one)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def leads_somewhere(folder, link, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_references_are_current():
    pages = runpy.run_path(str(DOCS / "generate.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text() != text]
    assert stale == [], "run `make docs`"


def test_every_link_and_anchor():
    links = [(p, link) for p in PAGES for link in re.findall(r"\]\((?!http)(.*?)\)", prose(p))]
    assert len(links) > len(PAGES)
    assert [(p.name, link) for p, link in links if not leads_somewhere(p.parent, link, p)] == []


def test_the_readme_links_to_every_page():
    readme = README.read_text()
    assert [p.name for p in DOCS.rglob("*.md") if f"({p.relative_to(ROOT)}" not in readme] == []


def test_pages_that_the_code_names_exist():
    named = [
        (path.name, link)
        for path, text in sources().items()
        for link in re.findall(r"\bdocs/[\w/]+\.md(?:#[\w-]+)?", text)
    ]
    assert named
    assert [(name, link) for name, link in named if not leads_somewhere(ROOT, link)] == []


def test_files_that_the_pages_name_exist():
    folders = "|".join(
        re.escape(p.name) for p in ROOT.iterdir() if p.is_dir() and p.name != "build"
    )
    path = re.compile(rf"(?<![\w/.-])(?:{folders})/[\w./-]*[\w/](?![\w{{*-])")
    named = {name for page in PAGES for name in path.findall(re.sub(_CITED, "", page.read_text()))}
    assert named
    patterns = {name.replace("-N.", "-*.") for name in named}
    assert sorted(pattern for pattern in patterns if not any(ROOT.glob(pattern))) == []


def parse(arguments, *, is_whole):
    """A whole command has its values checked too. None is run."""
    command, context = main, click.Context(main)
    while isinstance(command, click.Group) and arguments and arguments[0][0] != "-":
        command, arguments = command.commands[arguments[0]], arguments[1:]
    if is_whole:
        command.make_context(command.name, arguments, context).close()
    else:
        known = {name for one in command.get_params(context) for name in one.opts}
        assert {word for word in arguments if word.startswith("--")} <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_and_flags(page, subtests):
    for block in blocks("sh", pages=[page]):
        with subtests.test(str(block)):
            assert subprocess.run(["bash", "-n"], input=block.text, text=True).returncode == 0
            for arguments in commands(block.text):
                parse(arguments, is_whole=True)
    flags = {name for command in every_command() for one in command.params for name in one.opts}
    for span in spans(page):
        if span.startswith("flopledger "):
            parse(commands(span)[0], is_whole=False)
        elif flag := re.match(r"--[a-z-]+", span):
            assert flag[0] in flags | OTHERS_FLAGS | {"--help"}


def test_the_systemd_units_commands():
    units = "".join(path.read_text() for path in (ROOT / "deploy" / "systemd").iterdir())
    started = commands(units)
    assert sorted(arguments[0] for arguments in started) == ["agent", "serve"]
    for arguments in started:
        parse(arguments, is_whole=True)


def test_variables_are_real_and_documented():
    variable = re.compile(r"FLOPLEDGER_[A-Z_]*[A-Z]\b")
    real = {one.envvar for command in every_command() for one in command.params if one.envvar}
    real |= {f"FLOPLEDGER_SQL_MAX_{name.upper()}" for name in vars(Limits())}
    for path, text in sources().items():
        if path.relative_to(ROOT).parts[0] not in ("benchmarks", "deploy", "docs", "tests"):
            real |= set(variable.findall(text))
    documented = {name for page in PAGES for name in variable.findall(page.read_text())}
    of_tests = set(re.findall(r"FLOPLEDGER_TEST_\w+", "".join(sources().values())))
    assert documented - of_tests == real - of_tests


def test_the_architecture_page_has_every_folder():
    folders = {path.parent.relative_to(ROOT) for path in sources() if path.name == "__init__.py"}
    names = {f"{name}/" for folder in folders for name in folder.parts[:2]}
    assert names - set(spans(DOCS / "architecture.md")) == {"flopledger_sdk/"}


def test_every_flag_has_help():
    options = [one for c in every_command() for one in c.params if isinstance(one, click.Option)]
    assert [one.opts for one in options if not one.help] == []


def test_every_kind_of_finding_has_a_row_and_says_what_to_do():
    page = (DOCS / "findings.md").read_text()
    sections = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^#|\Z)", page, re.DOTALL | re.MULTILINE))
    assert sorted(sections) == sorted(FINDING_KINDS)
    assert re.findall(r"^\| \[`(\w+)`", page, re.MULTILINE) == list(sections)
    assert [kind for kind, text in sections.items() if "**Do:**" not in text] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("formats.md", [found.name for found in FORMATS]),
        ("figures.md", [*Entry, *(cause for cause in Cause if cause is not Cause.COMPLETED)]),
    ],
)
def test_a_page_lists_all_that_the_code_has(page, names):
    assert set(names) - set(spans(DOCS / page)) == set()
