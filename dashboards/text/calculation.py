"""The calculator's answer as text, and the words for MFU that the report shares with it."""

from collections.abc import Iterator, Mapping
from typing import Any

from flopledger.core.gpus import Gpu
from flopledger.core.options import PRECISIONS
from flopledger.dashboards.wording import UNKNOWN, field, percent, printable

Row = Mapping[str, Any]


def against_peak(row: Row) -> str:
    rate = f"{row['tflops_per_gpu']:,.1f} TFLOP/s a GPU"
    if row["mfu"] is None:
        return f"{UNKNOWN}; {rate}"
    precision = f"{row['precision'].upper()} " if row["precision"] else ""
    peak = f"a dense {precision}peak of {row['peak_tflops']:,g}"
    assumed = " (assumed)" if row["precision_assumed"] else ""
    return f"{percent(row['mfu'])}: {rate} against {peak}{assumed}"


def flops_rule(row: Row) -> str:
    gflops = row["flops_per_token"] / 1e9
    return f"{gflops:,.4g} GFLOPs a token from {row['model']}, {row['flops_rule']}"


def render(answer: Row, *, width: int) -> str:
    return "\n".join(_lines(answer, width))


def _lines(answer: Row, width: int) -> Iterator[str]:
    if answer["tflops_per_gpu"] is not None:
        yield from field("MFU", against_peak(answer), width)
    if answer["hardware_tflops_per_gpu"] is not None:
        rate = f"{answer['hardware_tflops_per_gpu']:,.1f} TFLOP/s a GPU"
        text = f"{percent(answer['hfu'])}: {rate} with {answer['recompute']} recomputation"
        yield from field("HFU", text, width)
    yield from field("FLOPs", flops_rule(answer), width)
    if answer["peak_tflops"]:
        yield from field("Peak", answer["peak_source"], width)
    if answer["terms"]:
        yield ""
        yield from _terms(answer)
    if answer["notes"]:
        yield ""
    for at, note in enumerate(answer["notes"]):
        yield from field("" if at else "Notes", note, width)


def _terms(answer: Row) -> Iterator[str]:
    line = "{:22}{:>18}{:>6}{:>20}{:>8}".format
    total = answer["flops_per_token"]
    yield line("Term", "Multiply-adds", "Each", "FLOPs a token", "Share")
    for term in answer["terms"]:
        flops = term["flops_per_token"]
        cells = (f"{term['multiply_adds']:,.0f}", f"× {term['flops_each']}", f"{flops:,.0f}")
        yield line(term["term"], *cells, percent(flops / total))
    yield line("model FLOPs", "", "", f"{total:,.0f}", percent(1))
    if hardware := answer["hardware_flops_per_token"]:
        again = hardware - total
        yield line("recomputation", "", "", f"{again:,.0f}", "+" + percent(again / total))


def catalogue(presets: list[str], gpus: list[Gpu], *, width: int) -> str:
    lines = [*field("Models", ", ".join(presets), width), ""]
    name_width = max(len(gpu.name) for gpu in gpus) + 2
    lines.append("Dense TFLOP/s".ljust(name_width + 4) + "".join(f"{p:>9}" for p in PRECISIONS))
    for gpu in gpus:
        peaks = (f"{gpu.peaks_tflops[p]:,g}" if p in gpu.peaks_tflops else "-" for p in PRECISIONS)
        lines.append(printable(gpu.name).ljust(name_width + 4) + "".join(f"{p:>9}" for p in peaks))
    return "\n".join(lines)
