"""nanoGPT's standard output. It counts from 0, and times only the iteration that it prints."""

import re
from collections.abc import Iterator

from flopledger.core.facts import Kind
from flopledger.ingest.parsing import launcher
from flopledger.ingest.parsing.logs import COUNT, fact, figure, log_format, setting
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount, real
from flopledger.ingest.reading import Fact

_STEP = re.compile(rf"iter {COUNT}: loss (\S+), time ([\d.]+)ms(?:, mfu (-?[\d.]+)%)?")
_EVALUATED = re.compile(rf"step {COUNT}: train loss \S+, val loss ")
_TOKENS = re.compile(r"tokens per iteration will be: ([\d,]{1,15})")
_PARAMETERS = re.compile(r"number of parameters: (\d{1,7}\.\d\d)M")
# A line of the config file, which is printed whole, or of a flag that overrides it.
_CONFIG = re.compile(
    r"(?:^|: ?|found )(n_layer|n_head|n_embd|block_size|vocab_size|max_iters|dtype|init_from)"
    r" ?= ?['\"]?([\w-]{1,20})['\"]?\s*(?:$|#|\(inside)"
)


def parse_line(text: str, times: TimeReader) -> Iterator[Fact]:
    if match := _STEP.search(text):
        yield launcher.step(
            text[: match.start()],
            times,
            int(match[1]) + 1,
            duration_s=amount(match[3], "the iteration's time", 1e10) / 1e3,
            loss=real(match[2], "the loss"),
            mfu=figure(match[4], 0.01),
        )
    elif match := _EVALUATED.search(text):
        yield fact(Kind.EVAL_END, step=int(match[1]))
    elif "saving checkpoint to " in text:
        yield fact(Kind.SAVE_START)
    elif "Overriding config with " in text:
        yield fact(Kind.LAUNCH)
    elif match := _TOKENS.search(text):
        yield fact(Kind.LAUNCH)
        yield setting("tokens_per_step", match[1].replace(",", ""))
    elif match := _PARAMETERS.search(text):
        yield setting("nanogpt.parameters", round(float(match[1]) * 1e6))
    elif "=" in text and len(text) < 500 and (match := _CONFIG.search(text)):
        yield setting(f"nanogpt.{match[1]}", match[2])
    yield from launcher.parse_line(text, times)


FORMAT = log_format(
    "nanogpt",
    parse_line,
    step_line=_STEP.pattern,
    opening_line=_TOKENS.pattern,
    example="'iter 10: loss 3.1462, time 13.86ms'",
)
