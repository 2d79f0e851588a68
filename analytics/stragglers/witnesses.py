"""What GPU telemetry adds to a verdict. It never starts one: a GPU that waits looks busy too."""

import polars as pl

from flopledger.analytics.findings import DIRECT, Finding
from flopledger.analytics.series.book import Series
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.places import Places

_LOW_CLOCK = 0.97
_HOT_C = 8
# NVML's bits for hardware slowdown, software and hardware thermal slowdown, and the power brake.
_THROTTLED = 0x08 | 0x20 | 0x40 | 0x80
_ERRORS = {"nvlink_crc_errors": "NVLink CRC errors", "pcie_replays": "PCIe replays"}
READ_COLUMNS = ("sm_clock_mhz", "gpu_temp_c", "clock_events", *_ERRORS)
_MAX_NAMED = 2
# Of a long finding in a large job, only the end is looked at.
_GPU_US, _LEAST_US = 500 * US_PER_HOUR, 120 * US_PER_S


def gpu_readings(samples: pl.DataFrame) -> pl.DataFrame:
    """A row for each GPU. `samples` has READ_COLUMNS."""
    return (
        samples.group_by("gpu")
        .agg(
            pl.col("sm_clock_mhz", "gpu_temp_c").median(),
            *(pl.col(name).max() - pl.col(name).min() for name in _ERRORS),
            throttled=((pl.col("clock_events") & _THROTTLED) > 0).mean(),
        )
        .sort("sm_clock_mhz", "gpu", nulls_last=True)
    )


def add_gpu_evidence(finding: Finding, series: Series, places: Places) -> None:
    if finding.start_us is None or finding.end_us is None:
        return
    own = finding.gpus or [
        gpu for host in finding.hosts for gpu in places.gpus_of(host, finding.end_us)
    ]
    recent_us = max(_GPU_US // len(series.summary.gpus), _LEAST_US)
    gpus = series.readings(max(finding.start_us, finding.end_us - recent_us), finding.end_us)
    usual_mhz, usual_c = gpus.select(pl.col("sm_clock_mhz", "gpu_temp_c").median()).row(0)
    suspected = gpus.filter(pl.col("gpu").is_in(own))
    said = []
    for gpu in suspected.iter_rows(named=True):
        signs = [f"counted {gpu[name]:,} {what}" for name, what in _ERRORS.items() if gpu[name]]
        if finding.kind != "slow_link":
            if gpu["sm_clock_mhz"] and gpu["sm_clock_mhz"] < _LOW_CLOCK * usual_mhz:
                signs.append(f"ran at {gpu['sm_clock_mhz']:,.0f} MHz against {usual_mhz:,.0f}")
            if gpu["gpu_temp_c"] and gpu["gpu_temp_c"] > usual_c + _HOT_C:
                signs.append(f"was at {gpu['gpu_temp_c']:.0f} °C against {usual_c:.0f}")
            if (gpu["throttled"] or 0) > 0.1:
                signs.append(f"was throttled in {gpu['throttled']:.0%} of its samples")
        if signs:
            said.append(f"The GPU {gpu['gpu']} {', and '.join(signs)}.")
    if said:
        finding.confidence = max(finding.confidence, DIRECT if finding.gpus else 0)
        finding.evidence[1:1] = said[:_MAX_NAMED]
    elif suspected["sm_clock_mhz"].count() and finding.kind != "slow_link":
        finding.evidence.append("GPU telemetry from there shows no low clock, heat or errors.")
