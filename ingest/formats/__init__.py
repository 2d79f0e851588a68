"""One module for each format: bytes in, frames out. A file's name never decides its format."""

from collections.abc import Mapping, Sequence
from typing import Any

from flopledger.core.errors import InputError
from flopledger.ingest.formats import (
    amd_exporter,
    bytedance,
    contract_table,
    dcgm_diag,
    dcgm_exporter,
    dcgm_table,
    dcgmi_dmon,
    event_table,
    flight_recorder,
    grafana_csv,
    inspector,
    inspector_metrics,
    inventory,
    job_stderr,
    kernel_log,
    kubernetes,
    llmc,
    log_pattern,
    maxtext,
    megatron,
    mllog,
    mlperf_scaling,
    mlperf_system,
    model_config,
    nanogpt,
    nccl_log,
    nccl_ras,
    nccl_tests,
    nemo,
    node_exporter,
    nvidia_smi,
    profiler_trace,
    prometheus_api,
    sacct,
    scontrol,
    sdk,
    sinfo,
    slurm_json,
    tensorboard,
    torchtitan,
    trainer_state,
)
from flopledger.ingest.parsing.logs import LogFormat, whose_log
from flopledger.ingest.reading import Format
from flopledger.ingest.source import Source

Patterns = Sequence[Mapping[str, Any]]
"""The `[[log_pattern]]` tables of the settings."""

# An MLPerf result often holds its trainer's own lines too.
_LOG_FORMATS = (
    mllog.FORMAT,
    megatron.FORMAT,
    torchtitan.FORMAT,
    nemo.FORMAT,
    maxtext.FORMAT,
    llmc.FORMAT,
    nanogpt.FORMAT,
)
# The first match wins. Logs come last, because recognising one can take a pass over all of it.
FORMATS = (
    tensorboard.FORMAT,
    bytedance.FORMAT,
    bytedance.META_FORMAT,
    inspector.FORMAT,
    sdk.FORMAT,
    profiler_trace.FORMAT,
    flight_recorder.FORMAT,
    trainer_state.FORMAT,
    nccl_ras.FORMAT,
    dcgm_diag.FORMAT,
    mlperf_system.FORMAT,
    mlperf_scaling.FORMAT,
    slurm_json.FORMAT,
    kubernetes.FORMAT,
    model_config.FORMAT,
    prometheus_api.FORMAT,
    grafana_csv.FORMAT,
    dcgm_exporter.FORMAT,
    amd_exporter.FORMAT,
    node_exporter.FORMAT,
    inspector_metrics.FORMAT,
    dcgmi_dmon.FORMAT,
    event_table.FORMAT,
    contract_table.FORMAT,
    sacct.FORMAT,
    nvidia_smi.FORMAT,
    dcgm_table.FORMAT,
    *_LOG_FORMATS,
    scontrol.FORMAT,
    sinfo.FORMAT,
    inventory.FORMAT,
    nccl_tests.FORMAT,
    kernel_log.FORMAT,
    job_stderr.FORMAT,
    nccl_log.FORMAT,
)
_BINARY_FORMATS = (tensorboard.FORMAT, bytedance.FORMAT, flight_recorder.FORMAT)


def line_formats(patterns: Patterns = ()) -> tuple[Format, ...]:
    """Every trainer format that is read a line at a time, the user's own first."""
    return (*log_pattern.formats(patterns), *_LOG_FORMATS)


def detect(source: Source, patterns: Patterns = ()) -> Format:
    if not source.head or source.head.isspace():
        raise InputError("the file is empty")
    for candidate in FORMATS if source.is_text else _BINARY_FORMATS:
        if candidate is _LOG_FORMATS[0]:
            own = log_pattern.formats(patterns)
            if found := (own and whose_log(source, own)) or whose_log(source, _LOG_FORMATS):
                return found
        elif not isinstance(candidate, LogFormat) and candidate.recognises(source):
            return candidate
    what = "text" if source.is_text else "binary data"
    raise InputError(f"{what} in no format that flopledger reads; no step or sample was found")
