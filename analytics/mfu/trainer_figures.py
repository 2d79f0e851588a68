"""A trainer's own TFLOP/s and MFU, and the likely reason that they differ from ours."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, NamedTuple

from flopledger.analytics.mfu.flops import FULL_RECOMPUTE, Workload
from flopledger.analytics.mfu.peak import Peak
from flopledger.analytics.settings import trainer_of
from flopledger.core.models import is_set

_A100_TFLOPS = 312.0
_SAME = 0.02
_FITS = 0.015
# A convention that the trainer is not known for must improve the fit by this much.
_COST_OF_A_GUESS = 0.01


@dataclass
class TrainerFigures:
    tflops_per_gpu: float | None = None
    mfu: float | None = None
    difference: str | None = None
    notes: list[str] = field(default_factory=list)


class Ours(NamedTuple):
    workload: Workload | None
    flops_per_token: float
    median_tokens_per_gpu_s: float
    tflops_per_gpu: float


class _Convention(NamedTuple):
    words: str
    is_known: bool
    """The trainer at hand is known to count this way."""
    change: Callable[[Workload], Workload] = lambda workload: workload
    extra_flops: Callable[[Workload], float] = lambda workload: 0.0


def _conventions(trainer: str, *, is_grouped: bool) -> Iterator[_Convention]:
    """Ways to count that differ from ours."""
    is_deepspeed = trainer == "megatrondeepspeed"
    is_square = is_deepspeed or trainer in ("torchtitan", "nanogpt")
    yield _Convention("counts the full square of attention", is_square, _with(attention="full"))
    yield _Convention("counts causal attention", not is_square, _with(attention="causal"))
    yield _Convention("leaves out attention", False, _with(attention="none"))
    yield _Convention("ignores the window", trainer == "megatron", _with_model(window=None))
    yield _Convention("leaves out multi-token prediction", False, _with_model(mtp_modules=0))
    yield _Convention("counts frozen weights as trained", False, _with(lora=None))
    yield _Convention("counts the input embedding", False, extra_flops=_embedding_flops)
    if is_deepspeed:
        yield _Convention("drops the key and value projections", True, _without_keys_and_values)
        yield _Convention("counts recomputation", True, extra_flops=_deepspeed_recomputed)
    # Its versions that counted only the layers twice had no grouped queries.
    if not (is_deepspeed and is_grouped):
        recomputed = Workload.recomputed_flops_per_token
        yield _Convention("counts recomputation", is_deepspeed, extra_flops=recomputed)


def _with(**changes: Any) -> Callable[[Workload], Workload]:
    return lambda workload: replace(workload, **changes)


def _with_model(**changes: Any) -> Callable[[Workload], Workload]:
    return lambda old: replace(old, model=old.model and replace(old.model, **changes))


def _embedding_flops(workload: Workload) -> float:
    return 6 * workload.model.hidden * workload.model.vocab if workload.model else 0


def _without_keys_and_values(workload: Workload) -> Workload:
    """Megatron-DeepSpeed divides 2 by the size of a query group, in whole numbers."""
    is_dropped = workload.model and workload.model.heads > 2 * workload.model.kv_heads
    return _with_model(kv_heads=0)(workload) if is_dropped else workload


def _deepspeed_recomputed(workload: Workload) -> float:
    """Later versions add a whole forward pass, the output projection's too."""
    if workload.recompute and workload.recompute.parts == FULL_RECOMPUTE.parts:
        return workload.flops_per_token() / 3
    return workload.recomputed_flops_per_token()


def trainer_figures(settings: Mapping[str, str], ours: Ours | None, peak: Peak) -> TrainerFigures:
    trainer = trainer_of(settings)
    tflops, mfu = _figure(settings, "printed_tflops"), _figure(settings, "printed_mfu")
    own_peak = _figure(settings, "printed_peak_tflops") or (tflops and mfu and tflops / mfu)
    if trainer == "nanogpt":
        own_peak = own_peak or _A100_TFLOPS
    if not tflops and mfu and own_peak:
        tflops = mfu * own_peak
    figures = TrainerFigures(tflops, mfu)
    is_a100 = peak.gpu is not None and peak.gpu.peaks_tflops.get("bf16") == _A100_TFLOPS
    is_default = is_set(settings.get("printed_peak_is_fallback")) or trainer == "nanogpt"
    if own_peak and peak.gpu_model and "a100" not in peak.gpu_model.lower():
        # A TensorBoard file does not say that the trainer fell back, but its figures show it.
        is_default |= math.isclose(own_peak, _A100_TFLOPS, rel_tol=0.002)
    if mfu and is_default and not is_a100:
        figures.mfu = None
        figures.notes.append(_default_peak_note(own_peak or _A100_TFLOPS, peak.gpu_model))
    reasons = _about_flops(tflops, ours, trainer) if tflops and ours else []
    if figures.mfu and own_peak and peak.tflops and not _is_same(own_peak, peak.tflops):
        reasons.append(f"It divides by a peak of {own_peak:,.0f} TFLOP/s, not {peak.tflops:,g}.")
    figures.difference = " ".join(reasons) or None
    return figures


def _figure(settings: Mapping[str, str], name: str) -> float | None:
    try:
        value = float(settings.get(name, ""))
    except ValueError:
        return None
    return value if math.isfinite(value) and value > 0 else None


def _is_same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_SAME)


def _default_peak_note(peak_tflops: float, gpu_model: str | None) -> str:
    whose = "an A100's" if _is_same(peak_tflops, _A100_TFLOPS) else "its default"
    gpu = f"not that of the {gpu_model}" if gpu_model else "whatever the GPU"
    return (
        f"The trainer printed its MFU against {whose} peak of {peak_tflops:,.0f} TFLOP/s, {gpu}, "
        "so that figure is not repeated here."
    )


def _about_flops(tflops: float, ours: Ours, trainer: str) -> list[str]:
    if _is_same(tflops, ours.tflops_per_gpu):
        return []
    # The trainer's figure is a median, so it is set against the median step.
    theirs = tflops * 1e12 / ours.median_tokens_per_gpu_s
    reasons = []
    if not _is_same(theirs, ours.flops_per_token):
        if ours.workload and (words := _best_fit(ours.workload, theirs, trainer)):
            listed = " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
            reasons.append(f"It likely {listed}.")
        else:
            reasons.append(
                f"Its figure implies {theirs / 1e9:,.4g} GFLOPs a token, which no known convention "
                "gives: check the model, the batch and the number of GPUs."
            )
    at_median = ours.flops_per_token * ours.median_tokens_per_gpu_s / 1e12
    if not reasons or not _is_same(at_median, ours.tflops_per_gpu):
        reasons.append("Its figure is of the median step, and ours of all steps after warm-up.")
    return reasons


def _best_fit(workload: Workload, flops_per_token: float, trainer: str) -> list[str]:
    """The conventions that, applied to our count, come closest to the trainer's."""

    def count(conventions: tuple[_Convention, ...]) -> float:
        changed = workload
        for convention in conventions:
            changed = convention.change(changed)
        return changed.flops_per_token() + sum(c.extra_flops(changed) for c in conventions)

    unchanged = count(())
    is_grouped = bool(workload.model and workload.model.kv_heads < workload.model.heads)
    conventions = _conventions(trainer, is_grouped=is_grouped)
    possible = [one for one in conventions if count((one,)) != unchanged]
    best: tuple[float, list[str]] = (math.inf, [])
    for size in range(1, len(possible) + 1):
        for chosen in combinations(possible, size):
            error = abs(count(chosen) / flops_per_token - 1)
            guesses = sum(not convention.is_known for convention in chosen)
            cost = error + guesses * _COST_OF_A_GUESS
            words = [convention.words for convention in chosen]
            if error <= _FITS and guesses <= 2 and cost < best[0] and len(set(words)) == size:
                best = (cost, words)
    return best[1]
