"""Numbers and users' text, as they are shown."""

import textwrap
from collections.abc import Iterator, Sequence

from flopledger.core.control_characters import CONTROL

UNKNOWN = "unknown"
LABEL_WIDTH = 11


def printable(text: str) -> str:
    """A job's name must not be able to move the cursor, or forge a line."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable_json(document: bytes) -> bytes:
    """The same JSON. Its writer has escaped only the characters below the space."""
    others = document.translate(None, bytes(range(0x7F))).decode()
    for character in set(CONTROL.findall(others)):
        document = document.replace(character.encode(), b"\\u%04x" % ord(character))
    return document


def field(label: str, text: str, width: int) -> list[str]:
    """Lines of text that hang from a label."""
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=f"{label} ".ljust(LABEL_WIDTH),
        subsequent_indent=" " * LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )


def number(value: float | None) -> str:
    """Three significant figures, or the whole part with one decimal."""
    if value is None:
        return UNKNOWN
    if value >= 100:
        return f"{value:,.1f}"
    return "<0.001" if 0 < value < 0.001 else f"{value:#.3g}".removesuffix(".") if value else "0"


def percent(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> Iterator[str]:
    """The first `left` columns hold text, and the rest numbers."""
    lines = [[printable(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(
            cell.ljust(w) if at < left else cell.rjust(w)
            for at, (cell, w) in enumerate(zip(line, widths, strict=True))
        )


def amount(value: float | None) -> str:
    """As `number`, with no decimals where they would only be clutter."""
    return f"{value:,.0f}" if value is not None and value >= 100 else number(value)


def in_words(kind: str) -> str:
    return kind.replace("_", " ").replace("gpu", "GPU")
