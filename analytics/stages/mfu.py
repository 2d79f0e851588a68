"""Measure a job's throughput and MFU, from its steps and from its counters."""

from dataclasses import asdict

from flopledger.analytics.mfu.counters import counter_figures
from flopledger.analytics.mfu.peak import Peak, find_peak
from flopledger.analytics.mfu.throughput import TERA, printed_figures, throughput
from flopledger.analytics.settings import job_settings
from flopledger.analytics.stages.case import Case
from flopledger.core.frames import S_PER_HOUR


def measure_mfu(case: Case) -> None:
    row = case.row
    peak = find_peak(job_settings(case.job), case.options, case.telemetry.gpu_models)
    row |= {"gpu_model": peak.gpu_model, "precision_assumed": False}
    row["gpu_type"] = peak.gpu.name if peak.gpu else peak.gpu_model
    rates = throughput(case.runs, case.options)
    row |= asdict(rates)
    case.notes += rates.notes
    if case.runs:
        case.notes += peak.notes
        row |= {"peak_tflops": peak.tflops, "peak_source": peak.source}
        row |= {"precision": peak.precision, "precision_assumed": peak.is_assumed}
        _add_printed_figures(case, peak)
    if rates.tflops_per_gpu is not None and peak.tflops:
        row |= {"mfu": rates.tflops_per_gpu / peak.tflops, "mfu_source": "steps"}
        if rates.hardware_tflops_per_gpu:
            row["hfu"] = rates.hardware_tflops_per_gpu / peak.tflops
        if gpu_hours := row.get("gpu_hours"):
            paid_flops = gpu_hours * S_PER_HOUR * peak.tflops * TERA
            row["effective_mfu"] = (rates.kept_flops or 0) / paid_flops
    _read_counters(case, peak)


def _read_counters(case: Case, peak: Peak) -> None:
    found = counter_figures(case.telemetry.series, bool(case.runs), peak, case.gpus, case.row)
    case.row |= found.row
    case.notes += found.notes


def _add_printed_figures(case: Case, peak: Peak) -> None:
    printed = printed_figures(case.runs, case.options, peak)
    case.row["trainer_tflops_per_gpu"] = printed.tflops_per_gpu
    case.row |= {"trainer_mfu": printed.mfu, "trainer_difference": printed.difference}
    case.notes += printed.notes
