"""The GPU measurements that are stored, and the names that sources give them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

# DCGM marks "no value" with these numbers and the few above each.
BLANK_INT32 = 2_147_483_632
BLANK_FP64 = 2**47
BLANK_INT64 = 9_223_372_036_854_775_792

PERCENT = 0.01
_BYTES_TO_MIB = 2**-20


@dataclass(frozen=True)
class GpuField:
    column: str
    highest: float
    """A reading above this, or below zero, is impossible and is dropped."""
    names: dict[str, float]
    """Source names, lower case and without `DCGM_FI_`, and their factors to this unit."""


def _field(column: str, highest: float, same_unit: str = "", **scaled: float) -> GpuField:
    return GpuField(column, highest, dict.fromkeys((column, *same_unit.split()), 1.0) | scaled)


def _share(column: str, ratios: str, percentages: str = "") -> GpuField:
    return _field(column, 1, ratios, **dict.fromkeys(percentages.split(), PERCENT))


# `dev_` and `prof_` names are DCGM's, of every generation. `gpu_` and `pcie_` names are those of
# AMD's device-metrics-exporter, and `amd_` names those of its older amd_smi_exporter. The rest are
# nvidia-smi's, and what people call their columns.
GPU_FIELDS = (
    _share(
        "util",
        "dev_gpu_util_ratio",
        "dev_gpu_util gpu_util_pct gpu_util_percent gpu_utilization utilization_gpu "
        "gpu_gfx_activity gpu_usage amd_gpu_use_percent",
    ),
    _share(
        "memory_util",
        "dev_memory_util_ratio",
        "dev_mem_copy_util mem_copy_utilization mem_util_pct utilization_memory gpu_umc_activity",
    ),
    _share(
        "tensor_active",
        "prof_pipe_tensor_active prof_tensor_util_ratio",
        "gpu_prof_tensor_active_percent",
    ),
    # AMD's gpu_prof_sm_active is vector ALU use, which matrix work need not raise.
    _share("sm_active", "prof_sm_active prof_sm_util_ratio"),
    _share("engine_active", "prof_gr_engine_active prof_gr_engine_util_ratio"),
    _share("dram_active", "prof_dram_active prof_dram_util_ratio"),
    _field(
        "power_w",
        5000,
        "dev_power_usage dev_board_power_watts power power_draw power_draw_w gpu_power_usage "
        "gpu_package_power gpu_average_package_power amd_gpu_power_watts",
        amd_gpu_power=1e-6,
    ),
    _field(
        "energy_j",
        9e12,
        "dev_gpu_energy_joules_total",
        dev_total_energy_consumption=1e-3,
        energy_mj=1e-3,
        gpu_energy_consumed=1e-6,
    ),
    _field(
        "sm_clock_mhz",
        5000,
        "dev_sm_clock clocks_current_sm clocks_sm amd_gpu_sclk_mhz",
        dev_sm_clock_hertz=1e-6,
        amd_gpu_sclk=1e-6,
    ),
    _field(
        "memory_clock_mhz",
        20_000,
        "dev_mem_clock memory_clock clocks_current_memory clocks_mem amd_gpu_mclk_mhz",
        dev_memory_clock_hertz=1e-6,
        amd_gpu_mclk=1e-6,
    ),
    _field(
        "gpu_temp_c",
        150,
        "dev_gpu_temp dev_gpu_temp_celsius temp_c temperature_gpu gpu_edge_temperature "
        "gpu_junction_temperature",
        amd_gpu_current_temperature=1e-3,
    ),
    _field(
        "memory_temp_c",
        150,
        "dev_memory_temp dev_memory_temp_celsius temperature_memory gpu_memory_temperature",
    ),
    _field(
        "memory_used_mib",
        2**22,
        "dev_fb_used mem_used_mib memory_used gpu_used_vram",
        dev_fb_used_bytes=_BYTES_TO_MIB,
    ),
    _field(
        "memory_free_mib",
        2**22,
        "dev_fb_free memory_free gpu_free_vram",
        dev_fb_free_bytes=_BYTES_TO_MIB,
    ),
    _field(
        "nvlink_bytes_per_s",
        9e12,
        "dev_nvlink_throughput_bytes_per_second",
        dev_nvlink_bandwidth_total=1e6,
        dev_nvlink_throughput_total=1e6,
    ),
    _field("xid", 1000, "dev_xid_errors dev_xid_error"),
    _field("recent_xid", 1000),
    _field(
        "clock_events",
        2**16,
        "dev_clock_throttle_reasons dev_clocks_event_reasons throttle_reasons "
        "clocks_event_reasons_active clocks_throttle_reasons_active",
    ),
    _field("power_violation_s", 1e9, dev_power_violation=1e-9),
    _field("thermal_violation_s", 1e9, dev_thermal_violation=1e-9),
    _field("pcie_replays", 2e9, "dev_pcie_replay_counter dev_pcie_replay_total pcie_replay_count"),
    _field(
        "ecc_double_bit_errors",
        2e9,
        "dev_ecc_dbe_vol_total ecc_dbe_volatile_total ecc_errors_uncorrected_volatile_total "
        "gpu_ecc_uncorrect_total",
    ),
    _field(
        "remapped_rows_correctable",
        1e6,
        "dev_correctable_remapped_rows dev_row_remap_correctable_total",
    ),
    _field(
        "remapped_rows_uncorrectable",
        1e6,
        "dev_uncorrectable_remapped_rows dev_row_remap_uncorrectable_total",
    ),
    _field("row_remap_failed", 1, "dev_row_remap_failure dev_row_remap_failed"),
    _field("row_remap_pending", 1, "dev_row_remap_pending"),
    _field(
        "ecc_single_bit_errors",
        2e9,
        "dev_ecc_sbe_vol_total ecc_sbe_volatile_total ecc_errors_corrected_volatile_total "
        "gpu_ecc_correct_total",
    ),
    _field(
        "nvlink_crc_errors",
        2e9,
        "dev_nvlink_crc_flit_error_count_total dev_nvlink_crc_flit_error_total",
    ),
    _field(
        "nvlink_replays", 2e9, "dev_nvlink_replay_error_count_total dev_nvlink_replay_error_total"
    ),
    _field(
        "nvlink_recoveries",
        2e9,
        "dev_nvlink_recovery_error_count_total dev_nvlink_recovery_error_total",
    ),
)

# The columns that show whether a GPU is at work.
ACTIVITY_COLUMNS = ("util", "engine_active", "sm_active", "tensor_active")
# No working GPU reads zero in these. It is how drivers report a sensor that is not there.
NEVER_ZERO_COLUMNS = ("power_w", "gpu_temp_c", "memory_temp_c")

# What these mean depends on a label: `clock_type`, and `xid`.
AMD_CLOCK = "gpu_clock"
XID_COUNT = "exp_xid_errors_count"

# DCGM 4.6 writes this as a percentage and dcgm-exporter 4.9 as a ratio.
UTIL_RATIO = "dev_gpu_util_ratio"
# Names that people give their own columns, in either of the two units.
_EITHER_UNIT = frozenset(
    ("util", "gpu_util", "gpu_utilization", "gpu_util_ratio", "memory_util", "dram_active")
) | frozenset(ACTIVITY_COLUMNS)


class Meaning(NamedTuple):
    field: GpuField
    factor: float
    is_either_unit: bool
    """Only the values can tell whether it is a ratio or a percentage; `factor` is the likelier."""


_BY_NAME = {
    spelling: (field, factor)
    for field in GPU_FIELDS
    for name, factor in field.names.items()
    for spelling in (name, name.removeprefix("dev_").removeprefix("prof_"))
}


def short_name(name: str) -> str:
    short = name.lower().removeprefix("dcgm_").removeprefix("fi_")
    # AMD's exporter can be given a prefix, and its operator gives it this one.
    return short if short in _BY_NAME else short.removeprefix("amd_")


@lru_cache(maxsize=4096)
def meaning(name: str) -> Meaning | None:
    short = short_name(name)
    if short not in _BY_NAME:
        return None
    return Meaning(*_BY_NAME[short], short == UTIL_RATIO or name.lower() in _EITHER_UNIT)


@lru_cache(maxsize=4096)
def is_gpu_field(name: str) -> bool:
    return short_name(name) in (AMD_CLOCK, XID_COUNT) or meaning(name) is not None
