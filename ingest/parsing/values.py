"""Numbers from untidy text."""

import math
import re

from flopledger.core.errors import InputError

MAX_COUNT = 2**53
# Kineto and the Inspector print a figure that they cannot compute as C does.
NOT_A_NUMBER = re.compile(rb'("\s*:\s*)(-?(?i:infinity|inf|nan))(?=\s*[,}])')
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, \u00a0\u202f'])\d{3}(\1\d{3})*(\.\d+)?")
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}([. \u00a0\u202f'])\d{3}(\1\d{3})*,\d+")
_BLANKS = frozenset(("", "-", "n/a", "na", "null", "none", "\\n", "#n/a"))


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _BLANKS)


def real(value: object, name: str) -> float:
    """Any float, NaN included."""
    try:
        if isinstance(value, str):
            value = value.strip()
            if _AMBIGUOUS_COMMA.fullmatch(value):
                raise InputError(
                    f"the comma in {name} {value!r} could mark thousands or decimals; for a "
                    "table, pass --decimal-mark"
                )
            if grouped := _GROUPED.fullmatch(value):
                return float(value.replace(grouped[1], ""))
            if "," in value and (grouped := _GROUPED_BY_POINTS.fullmatch(value)):
                value = value.replace(grouped[1], "")
            return float(value.replace(",", "."))
        if isinstance(value, int | float) and not isinstance(value, bool):
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{name} is {str(value)[:40]!r}, not a number")


def amount(value: object, name: str, highest: float = MAX_COUNT) -> float:
    number = real(value, name)
    if not (math.isfinite(number) and 0 <= number <= highest):
        raise InputError(f"{name} is {str(value)[:40]}, outside 0 to {highest:,.0f}")
    return number


def count(value: object, name: str, highest: float = MAX_COUNT) -> int:
    if isinstance(value, str) and _AMBIGUOUS_COMMA.fullmatch(value.strip()):
        value = value.replace(",", "")  # a count has no decimals
    number = amount(value, name, highest)
    if not number.is_integer():
        remedy = "; if its point marks thousands, pass --decimal-mark comma"
        is_grouped = isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value)
        raise InputError(
            f"{name} is {str(value)[:40]}, not a whole number{remedy if is_grouped else ''}"
        )
    return int(number)
