"""Take credentials and people's names out of text that is stored, or is to leave the team."""

import re
from collections.abc import Collection

REMOVED = "[removed]"
_SHORTEST_SECRET_CHARS, _LONGEST_SECRET_CHARS = len("token=ab"), 2000
_SECRET_NAME = (
    r"[\w.-]{0,80}"
    r"(?:token|secret|passw(?:or)?d|(?:api|access|account|private)[_-]?key|credential|signature)"
)
_SECRETS = (
    (r"(?<=://)[^\s/@]+@", ""),
    # The same, in a message that was cut short before its @.
    (r"(?<=://)[\w.%-]+:(?!\d+\b)[^\s/@'\"]+", REMOVED),
    (r"(?<=hooks\.slack\.com/)[\w/]+", REMOVED),
    (r"(\b[a-z][\w+.-]{0,20}://[^\s?#]{1,2000})\?[^\s'\"`]+", rf"\1?{REMOVED}"),
    (r"(?i)\b(bearer|basic) +[\w.~+/=-]{12,}", rf"\1 {REMOVED}"),
    (r"(?i)\b(token|key) +(?=[a-z]{0,40}\d)[a-z\d]{20,}", rf"\1 {REMOVED}"),
    (
        rf"(?i)(?<![\w.-])({_SECRET_NAME}(?:_\w+)?['\"]? ?[=:] ?|--{_SECRET_NAME} )"
        r"(?:'[^']*'|\"[^\"]*\"|\S+)",
        rf"\1{REMOVED}",
    ),
    (r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|wandb_v1_)[\w-]{16,}", REMOVED),
    (r"\b(?:nvapi-|AIza|ya29\.)[\w.-]{16,}", REMOVED),
    (r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]+\.[\w-]+\.[\w-]+|\b[0-9a-f]{40}\b", REMOVED),
)
_EMAIL = r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+"
# Folders are often named for their owner. Those of devices and the kernel are not.
_FOLDERS = r"(?<![\w/:.])(?!/(?:dev|proc|sys)/)~?/(?:[^\s/'\"`]+/)+"


def without_secrets(text: str) -> str:
    if len(text) < _SHORTEST_SECRET_CHARS:
        return text
    for pattern, replacement in _SECRETS:
        text = re.sub(pattern, replacement, text)
    return text


def excerpt(text: str, most_chars: int = 200) -> str:
    """On one line, to be stored and passed around. It is cut only once its credentials are out."""
    text = " ".join(text[: most_chars + _LONGEST_SECRET_CHARS].split())
    text = without_secrets(re.sub(r"(?<=\S)\?\w+=\S+", "", text))
    return text if len(text) <= most_chars else text[: most_chars - 1] + "…"


def anonymous(text: str, names: Collection[str], kept: Collection[str]) -> str:
    """`kept` are the names of hardware, which stay whole even where one of `names` is in them."""
    text = re.sub(_FOLDERS, "…/", re.sub(_EMAIL, REMOVED, without_secrets(text)))
    words = sorted({*names, *kept} - {""}, key=lambda word: (-len(word), word))
    if not words:
        return text
    pattern = rf"(?i)(?<![^\W_])(?:{'|'.join(map(re.escape, words))})(?![^\W_])"
    own = {word.lower() for word in kept}
    return re.sub(pattern, lambda word: word[0] if word[0].lower() in own else REMOVED, text)
