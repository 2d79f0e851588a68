"""The GPU measurements that are stored, and the names that sources give them."""

from dataclasses import dataclass

# DCGM marks "no value" with these numbers and the few above each.
BLANK_INT32 = 2_147_483_632
BLANK_FP64 = 2**47
BLANK_INT64 = 9_223_372_036_854_775_792

_PERCENT = 0.01
_BYTES_TO_MIB = 2**-20


@dataclass(frozen=True)
class GpuField:
    column: str
    highest: float
    """A reading above this, or below zero, is impossible and is dropped."""
    names: dict[str, float]
    """Source names, lower case and without `DCGM_FI_`, and their factors to this unit."""


def _field(column: str, highest: float, *same_unit: str, **scaled: float) -> GpuField:
    return GpuField(column, highest, dict.fromkeys((column, *same_unit), 1.0) | scaled)


# DCGM 4.6 writes this one as a percentage and dcgm-exporter 4.9 as a ratio.
AMBIGUOUS_UTIL_NAMES = ("dev_gpu_util_ratio", "util")

GPU_FIELDS = (
    _field(
        "util",
        1,
        "dev_gpu_util_ratio",
        dev_gpu_util=_PERCENT,
        gpu_util=_PERCENT,
        gpu_util_pct=_PERCENT,
        gpu_utilization=_PERCENT,
        utilization_gpu=_PERCENT,
    ),
    _field("tensor_active", 1, "prof_pipe_tensor_active", "prof_tensor_util_ratio"),
    _field("sm_active", 1, "prof_sm_active", "prof_sm_util_ratio"),
    _field("engine_active", 1, "prof_gr_engine_active", "prof_gr_engine_util_ratio"),
    _field("dram_active", 1, "prof_dram_active", "prof_dram_util_ratio"),
    _field("power_w", 5000, "dev_power_usage", "dev_board_power_watts", "power", "power_draw"),
    _field(
        "energy_j",
        1e13,
        "dev_gpu_energy_joules_total",
        dev_total_energy_consumption=1e-3,
        energy_mj=1e-3,
    ),
    _field(
        "sm_clock_mhz",
        5000,
        "dev_sm_clock",
        "clocks_current_sm",
        "clocks_sm",
        dev_sm_clock_hertz=1e-6,
    ),
    _field(
        "memory_clock_mhz",
        20_000,
        "dev_mem_clock",
        "memory_clock",
        "clocks_current_memory",
        "clocks_mem",
        dev_memory_clock_hertz=1e-6,
    ),
    _field("gpu_temp_c", 150, "dev_gpu_temp", "dev_gpu_temp_celsius", "temp_c", "temperature_gpu"),
    _field(
        "memory_temp_c", 150, "dev_memory_temp", "dev_memory_temp_celsius", "temperature_memory"
    ),
    _field(
        "memory_used_mib",
        2**22,
        "dev_fb_used",
        "mem_used_mib",
        "memory_used",
        dev_fb_used_bytes=_BYTES_TO_MIB,
    ),
    _field("xid", 1000, "dev_xid_errors", "dev_xid_error"),
    _field(
        "clock_events",
        2**16,
        "dev_clock_throttle_reasons",
        "dev_clocks_event_reasons",
        "throttle_reasons",
        "clocks_event_reasons_active",
        "clocks_throttle_reasons_active",
    ),
    _field("pcie_replays", 2e9, "dev_pcie_replay_counter", "dev_pcie_replay_total"),
    _field(
        "ecc_double_bit_errors",
        2e9,
        "dev_ecc_dbe_vol_total",
        "ecc_errors_uncorrected_volatile_total",
    ),
    _field(
        "remapped_rows_uncorrectable",
        1e6,
        "dev_uncorrectable_remapped_rows",
        "dev_row_remap_uncorrectable_total",
    ),
    _field("row_remap_failed", 1, "dev_row_remap_failure", "dev_row_remap_failed"),
)

# Each short name's field, and the factor to that field's unit.
FIELDS_BY_NAME = {
    spelling: (field, factor)
    for field in GPU_FIELDS
    for name, factor in field.names.items()
    for spelling in (name, name.removeprefix("dev_").removeprefix("prof_"))
}


def short_name(name: str) -> str:
    return name.lower().removeprefix("dcgm_").removeprefix("fi_")


def is_gpu_field(name: str) -> bool:
    return short_name(name) in FIELDS_BY_NAME
