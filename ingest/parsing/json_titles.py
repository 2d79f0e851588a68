"""Find the JSON document in text that was pasted with its command, a title or a code fence."""

import json
import re

_ABOVE = re.compile(r'(?:(?![ \t]*(?:\{|\[\s*\{))[^\n]{0,1000}\n){1,6}(?=[ \t]*\{\s*")')
_BELOW = re.compile(r"(?:\s*```)?(?:\s*[^\n{}]{0,200}[$#%>])?\s*")
_LONGEST_TOKEN_CHARS = 4096


def title_lines(head: str, *, is_whole: bool) -> int:
    """The lines above a file's one JSON document. 0 for any other file, such as a log with one."""
    above = _ABOVE.match(head)
    if not above or not above[0].strip():
        return 0
    try:
        _, end = json.JSONDecoder().raw_decode(head, head.index("{", above.end()))
    except json.JSONDecodeError as error:
        is_document = not is_whole and error.pos > len(head) - _LONGEST_TOKEN_CHARS
    except (RecursionError, ValueError):
        is_document = False
    else:
        is_document = is_whole and bool(_BELOW.fullmatch(head[end : end + 1000]))
        is_document &= len(head) - end < 1000
    return above[0].count("\n") if is_document else 0


def document_in(text: str, lines: int) -> str:
    """Lines keep their numbers."""
    body = "\n" * lines + re.split(r"\r\n?|\n", text, maxsplit=lines)[-1]
    end = body.rfind("}") + 1
    return body[:end] if len(body) - end < 1000 and _BELOW.fullmatch(body, end) else body
