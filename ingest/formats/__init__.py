"""One module for each format: bytes in, frames out. A file's name never decides its format."""

from flopledger.core.errors import InputError
from flopledger.ingest.formats import (
    amd_exporter,
    dcgm_exporter,
    dcgm_table,
    dcgmi_dmon,
    event_table,
    flight_recorder,
    grafana_csv,
    inspector,
    job_stderr,
    kernel_log,
    megatron,
    mllog,
    mlperf_scaling,
    mlperf_system,
    model_config,
    nccl_ras,
    nvidia_smi,
    prometheus_api,
    sacct,
)
from flopledger.ingest.reading import Format
from flopledger.ingest.source import Source

# The first match wins. Logs come last, because recognising one can take a pass over all of it.
FORMATS = (
    flight_recorder.FORMAT,
    inspector.FORMAT,
    nccl_ras.FORMAT,
    mlperf_system.FORMAT,
    mlperf_scaling.FORMAT,
    model_config.FORMAT,
    prometheus_api.FORMAT,
    grafana_csv.FORMAT,
    dcgm_exporter.FORMAT,
    amd_exporter.FORMAT,
    dcgmi_dmon.FORMAT,
    event_table.FORMAT,
    sacct.FORMAT,
    nvidia_smi.FORMAT,
    dcgm_table.FORMAT,
    mllog.FORMAT,
    megatron.FORMAT,
    kernel_log.FORMAT,
    job_stderr.FORMAT,
)
_BINARY_FORMATS = (flight_recorder.FORMAT,)


def detect(source: Source) -> Format:
    if not source.head.strip():
        raise InputError("the file is empty")
    for candidate in FORMATS if source.is_text else _BINARY_FORMATS:
        if candidate.recognises(source):
            return candidate
    what = "text" if source.is_text else "binary data"
    raise InputError(f"{what} in no format that flopledger reads; no step or sample was found")
