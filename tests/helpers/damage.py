"""Seeded ways to spoil a file: its bytes, words, lines or cells, or the values in its structure."""

import io
import json
import math
import pickle
import re
import struct

import polars as pl

from flopledger.ingest.parsing.event_records import is_header, masked_crc
from flopledger.ingest.parsing.plain_pickle import load_plain

_NUMBERS = (0, -1, 0.5, 1e-9, 99_999, 2**31, 4_102_444_799, 10**13, 2**53, 2**63, 2**64, 1e308)
_TEXTS = (
    *("", " ", "x", "7", "None", "a\nb", "'", '"', "\\", "é٣²", "\ud800", "n[1-3", "n[1-999999]"),
    *("1970-01-01T00:00:00Z", "2099-12-31T23:59:59", "9999-12-31T23:59:59-23:00", "0001-01-01"),
)
_SHAPES = (None, True, [], [[]], [None], ["x"], [7], {}, {"a": {}})
_VALUES = (*_NUMBERS, -1e308, math.nan, math.inf, *_TEXTS, *_SHAPES)
_FIGURES = (*(b"%r" % n for n in _NUMBERS), b"9" * 12, b"9" * 5000, b"nan", b"", "٣".encode())
_WORDS = (*_FIGURES, *(text.encode(errors="ignore") for text in _TEXTS))
_BYTES = (b"", b"-", b"9" * 25, b'"', b",", b"|", b"\n", b"\xff", b"null", b"[]", b"e999", b"\0")


def _bytes(data, chance):
    data = bytearray(data[: chance.randrange(len(data))] if chance.random() < 0.3 else data)
    for _ in range(chance.randrange(4) if data else 0):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.randrange(3)] = chance.choice(_BYTES)
    return bytes(data)


def _replaced(pattern, words, data, chance):
    """One match, or every one that has the same words before it: a field of all records."""
    if not (matches := list(re.finditer(pattern, data))):
        return data
    chosen, word = chance.choice(matches), chance.choice(words)

    label = data[max(chosen.start() - 5, 0) : chosen.start()]
    is_all = chance.random() < 0.3
    alike = [m for m in matches if data.endswith(label, 0, m.start())] if is_all else [chosen]
    for match in reversed(alike[:200]):
        data = data[: match.start()] + word + data[match.end() :]
    return data


def _number(data, chance):
    return _replaced(chance.choice((rb"\d+", rb"\d+(?:\.\d+)?")), _FIGURES, data, chance)


def _word(data, chance):
    return _replaced(rb"[\w.:\[\]+-]+", _WORDS, data, chance)


def _lines(data, chance):
    lines = data.split(b"\n")
    one, other = (chance.randrange(len(lines)) for _ in range(2))
    if chance.random() < 0.2:
        return b"\n".join(chance.choice([lines[one:], lines[:one], lines[one:] + lines[:one]]))
    lines[one : one + 1] = chance.choice([[], [lines[other]], [lines[one] + lines[other]]])
    return b"\n".join(lines)


def _column(data, chance):
    delimiter = max((b",", b"|", b"\t", b" "), key=data.partition(b"\n")[0].count)
    rows = [line.split(delimiter) for line in data.split(b"\n")]
    at, other = (chance.randrange(len(rows[0])) for _ in range(2))
    word, how = chance.choice(_WORDS), chance.randrange(3)
    for n, row in enumerate(rows):
        row[at : at + 1] = ([], row[other : other + 1], [word] if n else row[at : at + 1])[how]
    return b"\n".join(map(delimiter.join, rows))


def stretched(data, chance):
    """A few bytes many times over, which is what makes a regular expression slow. In two sizes."""
    at = chance.randrange(len(data))
    piece = data[at : at + chance.choice((1, 1, 1, 2, 5, 12, 40))]
    rest = chance.choice((b"", b"", b"!")) + data[at:]
    return [data[:at] + piece * (size // len(piece)) + rest for size in (8_000, 40_000)]


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0)
    for key in keys:
        yield value, key
        yield from _places(value[key])


def spoil(document, chance):
    """Change it in place: one value, or that of one key wherever it is."""
    if not (places := list(_places(document))):
        return document
    holder, key = chance.choice(places)
    is_figure = isinstance(holder[key], int | float) and chance.random() < 0.6
    value = chance.choice(_NUMBERS if is_figure else _VALUES)
    if chance.random() < 0.15:
        del holder[key]
        return document
    alike = [one for one, name in places if name == key] if isinstance(key, str) else []
    for one in alike if alike and chance.random() < 0.3 else [holder]:
        one[key] = json.loads(json.dumps(value))
    return document


def _json(data, chance):
    lines = [data] if data.startswith((b"{\n", b"[\n")) else data.strip().split(b"\n")
    at = chance.randrange(len(lines))
    prefix, brace, rest = lines[at].partition(b"{")
    try:
        document = json.loads(brace + rest)
    except (ValueError, RecursionError):
        return _number(data, chance)
    indent = 1 if b"\n" in rest.strip() else None
    lines[at] = prefix + json.dumps(spoil(document, chance), indent=indent).encode()
    return b"\n".join(lines)


def _pickle(data, chance):
    return pickle.dumps(spoil(load_plain(data), chance), chance.randrange(2, 6))


def _parquet(data, chance):
    table = pl.read_parquet(data).head(2000)
    name, at = chance.choice(table.columns), chance.randrange(len(table))
    value = pl.lit(chance.choice((*_NUMBERS[:-3], math.nan, "x", None)))
    is_chosen = (pl.int_range(pl.len()) == at) | (chance.random() < 0.3)
    column = pl.when(is_chosen).then(value).otherwise(name).alias(name)
    table.with_columns(column).write_parquet(file := io.BytesIO())
    return file.getvalue()


def _event_record(data, chance):
    """With checksums that fit, or the damage would never reach the decoder."""
    records = []
    while len(data) > 12:
        end = 12 + int.from_bytes(data[:8], "little")
        records, data = [*records, data[12:end]], data[end + 4 :]
    record = bytearray(records[at := chance.randrange(len(records))])
    start = chance.randrange(len(record))
    figure = struct.pack(chance.choice(("<f", "<d")), chance.choice((-1, 1e38, math.nan, 4e9)))
    word = chance.choice((figure, chance.randbytes(1)))
    record[start : start + len(word)] = word
    records[at] = bytes(record)
    parts = (part for one in records for part in (struct.pack("<Q", len(one)), one))
    return b"".join(part + struct.pack("<I", masked_crc(part)) for part in parts)


def damaged(data, chance):
    """`data` is a sound file."""
    structured = (
        (data.startswith(b"\x80"), _pickle),
        (data.startswith(b"PAR1"), _parquet),
        (is_header(data), _event_record),
    )
    if spoiler := next((how for is_so, how in structured if is_so), None):
        return chance.choice((spoiler, spoiler, _bytes))(data, chance)
    own = _json if b'{"' in data or b"{\n" in data else _column
    for _ in range(chance.choice((1, 1, 2, 3))):
        data = chance.choice((_bytes, _number, _number, _word, _lines, own, own))(data, chance)
        data = data or b"\n"
    return data
