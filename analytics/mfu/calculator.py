"""MFU from a model and a rate of tokens, with no log."""

from typing import Any

from flopledger.analytics.mfu.peak import find_peak, impossible_mfu_note
from flopledger.analytics.mfu.workload import count_flops
from flopledger.core.options import Options


def calculate(options: Options, tokens_per_gpu_s: float | None) -> dict[str, Any]:
    """The keys that a job in `report --json` also has mean the same."""
    count = count_flops({}, options)
    peak = find_peak({}, options, [])
    notes = [*count.notes, *(peak.notes if tokens_per_gpu_s else ())]

    def tflops(flops_per_token: float | None) -> float | None:
        return flops_per_token and tokens_per_gpu_s and flops_per_token * tokens_per_gpu_s / 1e12

    def share_of_peak(rate_tflops: float | None) -> float | None:
        return rate_tflops and peak.tflops and rate_tflops / peak.tflops

    model_tflops = tflops(count.flops_per_token)
    hardware_tflops = tflops(count.hardware_flops_per_token)
    mfu = share_of_peak(model_tflops)
    if mfu and mfu > 1:
        notes.append(impossible_mfu_note(mfu, peak.precision))
    terms = count.workload.terms() if count.workload else []
    return {
        "model": count.source,
        "seq_len": options.seq_len,
        "attention": count.attention,
        "flops_rule": count.rule,
        "terms": [
            {
                "term": term.part.value,
                "multiply_adds": term.multiply_adds,
                "flops_each": term.flops_each,
                "flops_per_token": term.flops,
            }
            for term in terms
        ],
        "flops_per_token": count.flops_per_token,
        "tokens_per_gpu_s": tokens_per_gpu_s,
        "tflops_per_gpu": model_tflops,
        "gpu_model": peak.gpu.name if peak.gpu else peak.gpu_model,
        "peak_tflops": peak.tflops,
        "peak_source": peak.source,
        "precision": peak.precision,
        "precision_assumed": peak.is_assumed,
        "mfu": mfu,
        "recompute": count.recompute,
        "hardware_flops_per_token": count.hardware_flops_per_token,
        "hardware_tflops_per_gpu": hardware_tflops,
        "hfu": share_of_peak(hardware_tflops),
        "notes": notes,
    }
