"""The manual's pages, their code blocks, and the flopledger commands in those."""

import re
import shlex
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md")), ROOT / "sdk" / "README.md"]
_BLOCK = re.compile(r"^(?:<!-- (.*) -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
_COMMAND = re.compile(
    r"(?:^|^\$ |^\w+=\S+ |\$\(|-- |/bin/)flopledger (.*?)(?:\)\"|$)", re.MULTILINE
)


class Block(NamedTuple):
    page: Path
    line: int
    remark: str
    """The comment above it."""
    language: str
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def blocks(*languages, pages=PAGES):
    return [
        Block(page, text.count("\n", 0, match.start(3)), match[1] or "", match[2], match[3])
        for page, text in ((page, page.read_text()) for page in pages)
        for match in _BLOCK.finditer(text)
        if not languages or match[2] in languages
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def words(line):
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return list(lexer)


def commands(script):
    """The arguments of each flopledger command, with a path in place of each substitution."""
    plain = re.sub(r"\$\(date[^)]*\)|\$\w+", "/x", script.replace("\\\n", " "))
    return [
        list(takewhile(lambda word: word.strip("<>|&;"), words(line)))
        for line in _COMMAND.findall(plain)
    ]
