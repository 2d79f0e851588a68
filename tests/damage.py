"""Seeded ways to spoil a file: its bytes, its words, its lines or its JSON values."""

import json
import re

_BYTES = (b"", b"-", b"9" * 25, b'"', b",", b"|", b"\n", b"\xff", b"null", b"[]", b"e999", b"\0")
_WORDS = (b"0", b"-1", b"9" * 13, b"9" * 400, b"1e308", b"nan", b"inf", b"1.5", b"", "٣".encode())
_VALUES = (None, True, -1, 0, 1.5, 1e308, 2**64, "", "x", "7", [], [[]], [None], {}, {"a": {}})


def _bytes(data, chance):
    data = bytearray(data[: chance.randrange(len(data))] if chance.random() < 0.3 else data)
    for _ in range(chance.randrange(4) if data else 0):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.randrange(3)] = chance.choice(_BYTES)
    return bytes(data)


def _number(data, chance):
    numbers = list(re.finditer(rb"\d+", data))
    if not numbers:
        return data
    number = chance.choice(numbers)
    return data[: number.start()] + chance.choice(_WORDS) + data[number.end() :]


def _lines(data, chance):
    lines = data.split(b"\n")
    one, other = (chance.randrange(len(lines)) for _ in range(2))
    lines[one : one + 1] = chance.choice([[], [lines[other]], [lines[one] + lines[other]]])
    return b"\n".join(lines)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0)
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _value(data, chance):
    lines = [data] if data.startswith(b"{\n") else data.strip().split(b"\n")
    at = chance.randrange(len(lines))
    prefix, brace, rest = lines[at].partition(b"{")
    try:
        document = json.loads(brace + rest)
        holder, key = chance.choice(list(_places(document)))
    except (ValueError, IndexError):
        return _number(data, chance)
    if chance.random() < 0.2:
        del holder[key]
    else:
        holder[key] = chance.choice(_VALUES)
    lines[at] = prefix + json.dumps(document).encode()
    return b"\n".join(lines)


def damaged(data, chance):
    return chance.choice((_bytes, _number, _lines, _value, _value))(data, chance)
