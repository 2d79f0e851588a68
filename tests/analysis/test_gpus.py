import json

import pytest

from flopledger.analytics.mfu.peak import find_peak
from flopledger.core.errors import InputError
from flopledger.core.gpus import GPUS, custom_gpus, find_gpu
from flopledger.core.options import Options

NAMES = {
    "GB200": ["NVIDIA Blackwell GPU (GB200)", "NVIDIA GB200 NVL72"],
    "GB300": ["NVIDIA Blackwell Ultra GPU (GB300)"],
    "B300": ["NVIDIA B300 SXM6 AC"],
    "GH200": ["NVIDIA-GH200-144G-HBM3e"],
    "A100": ["NVIDIA A100 80GB PCIe", "NVIDIA PG509-210", "NVIDIA A100-PG509-200", "a100sxm4"],
    "H100": ["nvidia_h100_80gb_hbm3", "H100 SXM", "h100"],
    "H100 PCIe": ["NVIDIA H100 PCIe", "H100-PCI-E", "h100pcie"],
    "H100 NVL": ["h100nvl", "H100 NVL Tensor Core GPU (PCIe)", "H100-PCIe-NVL"],
    "A6000": ["NVIDIA RTX A6000"],
    "MI350X": ["AMD Instinct MI350X"],
    "TPU v6e": ["TPU-trillium", "tpuv6e"],
    "H200 NVL": ["NVIDIA H200-NVL-141GB", "H200 PCIe"],
    "H20": ["NVIDIA H20-3e", "NVIDIA H20 NVL16"],
    "V100 PCIe": ["Tesla V100-PCIE-32GB"],
    "V100S": ["Tesla V100S-PCIE-32GB"],
    "L40": ["NVIDIA L40"],
    "RTX 5090": ["NVIDIA GeForce RTX 5090", "rtx5090"],
    "MI325X": ["AMD Instinct Mi325X VF"],
    "MI355X": ["AMD Instinct MI355 OAM"],
    "TPU v5e": ["TPU v5 lite"],
    None: [
        *("NVIDIA A10G", "GRID A100-10C", "NVIDIA H100-80C", "NVIDIA A10-24Q", "a100_3g.20gb"),
        *("NVIDIA H800 NVL", "NVIDIA A800 40GB Active", "Tesla V100-SXM3-32GB", "H100 or A100"),
        *("NVIDIA GeForce RTX 4090 D", "NVIDIA GeForce RTX 5090 Laptop GPU", "RTX 3090 Ti"),
        *("NVIDIA RTX 6000 Ada Generation", "AMD Instinct MI250X/MI250", ""),
    ],
}


@pytest.mark.parametrize(("name", "known_as"), [(n, k) for k, ns in NAMES.items() for n in ns])
def test_gpu_names(name, known_as):
    assert getattr(find_gpu(name), "name", None) == known_as


def test_each_listed_gpu_is_found_by_its_own_name():
    assert [find_gpu(gpu.name) for gpu in GPUS] == list(GPUS)


@pytest.mark.parametrize(
    ("written", "peak_tflops"),
    [
        *(("torch.bfloat16", 2250), ("16-mixed", 2250), ("TF32", 1125), ("NVFP4", 9000)),
        *(("bf16_with_mxfp8_mixed", 4500), ("float8_e4m3fn", 4500), ("fp32", None)),
    ],
)
def test_a_mixed_precision_has_the_peak_of_its_lowest(written, peak_tflops):
    assert find_peak({"precision": written}, Options(gpu="B200"), []).tflops == peak_tflops


@pytest.mark.parametrize(
    ("own", "printed", "peak_tflops"),
    [
        ("RTX 6000 Ada", "NVIDIA RTX 6000 Ada Generation", 1),
        ("H100", "NVIDIA H100 80GB HBM3", 1),
        ("H100", "NVIDIA H100 PCIe", 756),
        ("A100 3g.20gb", "NVIDIA A100 MIG 3g.20gb", 1),
        ("A100", "NVIDIA A10", 125),
    ],
)
def test_a_custom_gpu_adds_to_the_catalogue_or_replaces_one_entry(own, printed, peak_tflops):
    options = Options(custom_gpus=json.dumps([{"name": own, "bf16_tflops": 1}]))
    assert find_peak({}, options, [printed]).tflops == peak_tflops


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"bf16_tflops": 1}, "no name"),
        ({"name": "Z9"}, "no peak"),
        ({"name": "Z9", "bf16": 1}, "'bf16'; the keys are name, tf32_tflops"),
        *(({"name": "Z9", "fp8_tflops": bad}, "not a number") for bad in (0, "9", True, 9e14)),
    ],
)
def test_a_bad_custom_gpu_is_named(table, named):
    with pytest.raises(InputError, match=named):
        custom_gpus(json.dumps([table]))
