import re
import subprocess
import sys

import pytest

from flopledger.core.gpus import GPUS
from flopledger.core.models import PRESETS, find_preset
from flopledger.core.models.hugging_face import ARCHITECTURES

from calculations import MFU_PAGE, calculate, config_file, published_rows
from samples import CONFIG
from support import run, write

LLAMA = ("--model", "llama-3.1-8b", "--seq-len", 8192)
RATE = ("--gpu", "H100", "--tokens-per-gpu-s", 8000)


def test_the_answer_and_its_terms():
    answer = calculate(*LLAMA, *RATE)
    assert answer["flops_per_token"] == 51_470_401_536
    assert sum(term["flops_per_token"] for term in answer["terms"]) == answer["flops_per_token"]
    assert (answer["tflops_per_gpu"], answer["mfu"]) == pytest.approx((411.763, 411.763 / 989))
    assert (answer["attention"], answer["precision"], answer["hfu"]) == ("causal", "bf16", None)


def test_a_step_time_in_place_of_a_rate():
    answer = calculate(*LLAMA, "--step-s", 10, "--global-batch", 64, "--gpus", 8)
    assert answer["tokens_per_gpu_s"] == 64 * 8192 / 8 / 10


def test_with_no_rate_it_gives_the_flops_alone():
    answer = calculate(*LLAMA)
    assert (answer["tflops_per_gpu"], answer["mfu"], answer["notes"]) == (None, None, [])
    assert run("mfu", *LLAMA).stdout.startswith("FLOPs      51.47 GFLOPs a token")


@pytest.mark.parametrize(
    ("flags", "flops"),
    [
        (("--flops-per-token", "5e10"), 5e10),
        (("--params", "8.03B"), 6 * 8.03e9),
        (("--params", "8e9", "--lora"), 4 * 8e9),
        (("--params", "8e9", *LLAMA), 6 * 8e9 + 32 * 12 * 4096 * 4096),
    ],
)
def test_any_other_model_by_its_flops_or_its_parameters(flags, flops):
    assert calculate(*flags, *RATE)["mfu"] == pytest.approx(flops * 8000 / 989e12)


def test_a_checkpoints_folder_outranks_the_preset_of_its_name(tmp_path):
    folder = config_file(tmp_path / "gpt2", **CONFIG).parent
    assert calculate("--model", folder, "--seq-len", 8)["flops_per_token"] < 1e6


def test_the_settings_file_adds_a_gpu_and_may_give_a_list_of_lengths(tmp_path):
    table = re.search(r"```toml\n(.*?)```", MFU_PAGE, re.DOTALL)[1]
    settings = write(tmp_path / "s.toml", "packed-lengths = [4096, 4096]\n" + table)
    answer = calculate(*LLAMA, *RATE, "--gpu", "ACME Z9 96GB", "--config", settings)
    assert answer["mfu"] == pytest.approx(48_249_176_064 * 8000 / 400e12)
    assert "Acme Z9" in run("mfu", "--list", "--config", settings).stdout


def test_a_bad_custom_gpu_is_a_wrong_call(tmp_path):
    settings = write(tmp_path / "s.toml", '[[custom_gpu]]\nname = "Z9"\nbf16_tflops = nan\n')
    result = run("mfu", *LLAMA, "--config", settings)
    assert (result.exit_code, "bf16_tflops = nan" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (RATE, "--model, --params or --flops-per-token"),
        (("--model", "gpt2"), "--seq-len"),
        (("--model", "lama-3.1-8b"), "the nearest are llama-3.1-8b"),
        (("--model", "/dev/zero"), "too large"),
        ((*LLAMA, "--step-s", 1), "--global-batch"),
        ((*LLAMA, *RATE, "--step-s", 1), "not both"),
        ((*LLAMA, "--packed-lengths", "5,0"), "not a list of lengths"),
        *(((*LLAMA, "--tokens-per-gpu-s", bad), "positive") for bad in ("0", "-1", "nan", "inf")),
    ],
)
def test_a_wrong_call_names_its_cause(flags, named):
    result = run("mfu", *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert named in result.stderr


def test_the_list_has_every_preset_and_gpu():
    text = run("mfu", "--list").stdout
    assert [one.name for one in (*PRESETS, *GPUS) if one.name not in text] == []


def test_it_loads_neither_the_store_nor_polars():
    program = (
        "import sys; from flopledger.app.cli import main;"
        "main(['mfu', '--model', 'gpt2', '--seq-len', '8'], standalone_mode=False);"
        "sys.exit(str({'polars', 'chdb', 'clickhouse_connect'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.strip() == "set()"


def test_the_manual_lists_every_architecture():
    assert [name for name in ARCHITECTURES if f"`{name}`" not in MFU_PAGE] == []


def gpt(layers, hidden, heads, vocab=51200):
    sizes = {"n_layer": layers, "n_embd": hidden, "n_head": heads, "vocab_size": vocab}
    return {"model_type": "gpt2", **sizes}


# The published models that have no preset.
SHAPES = {
    "PaLM 540B": gpt(118, 18432, 48, 256000)
    | {"model_type": "llama", "head_dim": 256, "num_key_value_heads": 1, "n_inner": 73728},
    "GPT 22B": gpt(48, 6144, 64),
    "GPT 530B": gpt(105, 20480, 128),
    "GPT 1T": gpt(128, 25600, 160),
    "MPT 3B": gpt(32, 2560, 20, 50368),
    "MPT 7B": gpt(32, 4096, 32, 50368),
    "MPT 13B": gpt(40, 5120, 40, 50368),
    "MPT 70B": gpt(80, 8192, 64, 50368),
}


@pytest.mark.parametrize("row", published_rows(), ids=lambda row: row["Model"])
def test_the_manuals_table_is_what_the_calculator_gives(row, tmp_path):
    name = row["Model"]
    model = name if find_preset(name) else config_file(tmp_path, **SHAPES[name])
    rate = row["Tokens/s"].replace(",", "")
    flags = ("--seq-len", row["Length"], "--gpu", row["GPU"], "--tokens-per-gpu-s", rate)
    answer = calculate("--model", model, *flags, *row["Flags"].split())
    if row["Published"].endswith("%"):
        ours, shown = 100 * answer["mfu"], f"{answer['mfu']:.2%}"
    else:
        ours = answer["hardware_tflops_per_gpu"] or answer["tflops_per_gpu"]
        shown = f"{ours:.1f}"
    gap = ours / float(row["Published"].rstrip("%")) - 1
    assert (row["Ours"], row["Gap"]) == (shown, f"{gap:+z.1%}")
    assert abs(gap) < 0.01
