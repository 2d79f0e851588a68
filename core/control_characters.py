"""The characters that act on a terminal or a page, and are not just shown."""

import re

CONTROL = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
"""Escapes, line breaks, changes of the text's direction, and bytes that were never decoded."""
