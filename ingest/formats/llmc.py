"""llm.c's standard output: a table of settings, then a timed line for every step."""

import re
from collections.abc import Iterator

from flopledger.core.errors import InputError
from flopledger.core.facts import Kind
from flopledger.ingest.parsing import launcher
from flopledger.ingest.parsing.logs import COUNT, fact, figure, log_format, setting
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount, real
from flopledger.ingest.reading import Fact

_START = rf"step +{COUNT}/{COUNT}(?: \||:) (?:train )?loss +([^\s|(]+)"
_STEP = re.compile(
    rf"{_START}.{{0,200}}?[ (]([\d.]+) ms(?: \| ([\d.]+)% \w+ MFU)?(?: \||,) \d+ tok/s"
)
_CUT_STEP = re.compile(rf"{_START} \(\S+z\)\|")
_ROW = re.compile(r"\| ([a-zA-Z_ ]{1,30}?) +\| ([^|]{1,80}?) *\|\s*$")
_ROWS = {
    "sequence length T": "seq_len",
    "total batch size": "tokens_per_step",
    "num_processes": "gpus",
    "num_parameters": "parameters",
    "peak TFlops": "printed_peak_tflops",
    "device": "llmc.device",
    "precision": "llmc.precision",
    "vocab_size V": "llmc.vocab",
    "padded_vocab_size Vp": "llmc.padded_vocab",
    "num_layers L": "llmc.layers",
    "num_heads NH": "llmc.heads",
    "channels C": "llmc.channels",
}
_SAVING = re.compile(rf"Writing checkpoint at step {COUNT}")
_EVALUATED = re.compile(r"val loss -?(?:[\d.]+|nan|inf)\s*$|HellaSwag: \d+/\d+ = ")


def parse_line(text: str, times: TimeReader) -> Iterator[Fact]:
    if "tok/s" in text and (match := _STEP.search(text)):
        yield launcher.step(
            text[: match.start()],
            times,
            int(match[1]),
            total_steps=int(match[2]),
            duration_s=amount(match[4], "the step's time", 1e10) / 1e3,
            loss=real(match[3], "the loss"),
            mfu=figure(match[5], 0.01),
        )
        if match[1] == match[2]:
            yield fact(Kind.END, "trainer", value="COMPLETED")
    elif "z)|" in text and (match := _CUT_STEP.search(text)):
        if not launcher.shows_an_end(text):
            raise InputError(f"the line of step {match[1]} is cut short")
    elif "  | " in text and (match := _ROW.search(text)):
        if match[1] == "train data pattern":
            yield fact(Kind.LAUNCH)
        elif match[1] in _ROWS:
            yield setting(_ROWS[match[1]], match[2])
    elif match := _SAVING.search(text):
        yield fact(Kind.SAVE_START, step=int(match[1]))
    elif _EVALUATED.search(text) and "train loss" not in text:
        yield fact(Kind.EVAL_END)
    yield from launcher.parse_line(text, times)


FORMAT = log_format(
    "llmc",
    parse_line,
    step_line=_STEP.pattern,
    opening_line=r"\| train data pattern ",
    example="'step 1/100 | loss 10.9 | … | 3600.1 ms | 37.0% bf16 MFU | 145000 tok/s'",
)
