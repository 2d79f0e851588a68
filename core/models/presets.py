"""Well-known models by name."""

import re
from dataclasses import replace

from flopledger.core.models.shape import Experts, Latent, Model, Window


def _gpt(name: str, layers: int, hidden: int, heads: int) -> Model:
    return Model(name, layers, hidden, heads, heads, hidden // heads, 4 * hidden, False, 50257)


def _gpt_oss(name: str, layers: int, experts: int) -> Model:
    model = Model(name, layers, 2880, 64, 8, 64, 2880, True, 201088)
    return replace(
        model, experts=Experts(layers, experts, 4, 2880), window=Window(layers // 2, 128)
    )


def _sparse(model: Model, experts: int, active: int, width: int) -> Model:
    return replace(model, experts=Experts(model.layers, experts, active, width))


def _sliding(model: Model, keys: int, full_every: int) -> Model:
    return replace(model, window=Window(model.layers - model.layers // full_every, keys))


_DEEPSEEK_V3 = replace(
    Model("deepseek-v3", 61, 7168, 128, 128, 192, 18432, True, 129280),
    experts=Experts(58, 256, 8, 2048, shared_width=2048),
    latent=Latent(1536, 512, 128, 64, 128),
    mtp_modules=1,
)

# Layers, hidden size, heads, key/value heads, head size, MLP width, gating, vocabulary.
PRESETS = (
    Model("llama-2-7b", 32, 4096, 32, 32, 128, 11008, True, 32000),
    Model("llama-2-13b", 40, 5120, 40, 40, 128, 13824, True, 32000),
    Model("llama-2-70b", 80, 8192, 64, 8, 128, 28672, True, 32000),
    Model("llama-3.1-8b", 32, 4096, 32, 8, 128, 14336, True, 128256),
    Model("llama-3.1-70b", 80, 8192, 64, 8, 128, 28672, True, 128256),
    Model("llama-3.1-405b", 126, 16384, 128, 8, 128, 53248, True, 128256),
    Model("llama-3.2-1b", 16, 2048, 32, 8, 64, 8192, True, 128256),
    Model("llama-3.2-3b", 28, 3072, 24, 8, 128, 8192, True, 128256),
    _DEEPSEEK_V3,
    replace(
        _DEEPSEEK_V3,
        name="kimi-k2",
        heads=64,
        kv_heads=64,
        vocab=163840,
        experts=Experts(60, 384, 8, 2048, shared_width=2048),
        mtp_modules=0,
    ),
    _gpt_oss("gpt-oss-20b", 24, 32),
    _gpt_oss("gpt-oss-120b", 36, 128),
    Model("qwen3-0.6b", 28, 1024, 16, 8, 128, 3072, True, 151936),
    Model("qwen3-1.7b", 28, 2048, 16, 8, 128, 6144, True, 151936),
    Model("qwen3-4b", 36, 2560, 32, 8, 128, 9728, True, 151936),
    Model("qwen3-8b", 36, 4096, 32, 8, 128, 12288, True, 151936),
    Model("qwen3-14b", 40, 5120, 40, 8, 128, 17408, True, 151936),
    Model("qwen3-32b", 64, 5120, 64, 8, 128, 25600, True, 151936),
    _sparse(Model("qwen3-30b-a3b", 48, 2048, 32, 4, 128, 6144, True, 151936), 128, 8, 768),
    _sparse(Model("qwen3-235b-a22b", 94, 4096, 64, 4, 128, 12288, True, 151936), 128, 8, 1536),
    _sparse(Model("mixtral-8x7b", 32, 4096, 32, 8, 128, 14336, True, 32000), 8, 2, 14336),
    _sparse(Model("mixtral-8x22b", 56, 6144, 48, 8, 128, 16384, True, 32000), 8, 2, 16384),
    _sliding(Model("gemma-2-2b", 26, 2304, 8, 4, 256, 9216, True, 256000), 4096, 2),
    _sliding(Model("gemma-2-9b", 42, 3584, 16, 8, 256, 14336, True, 256000), 4096, 2),
    _sliding(Model("gemma-2-27b", 46, 4608, 32, 16, 128, 36864, True, 256000), 4096, 2),
    _sliding(Model("gemma-3-1b", 26, 1152, 4, 1, 256, 6912, True, 262144), 512, 6),
    _sliding(Model("gemma-3-4b", 34, 2560, 8, 4, 256, 10240, True, 262208), 1024, 6),
    _sliding(Model("gemma-3-12b", 48, 3840, 16, 8, 256, 15360, True, 262208), 1024, 6),
    _sliding(Model("gemma-3-27b", 62, 5376, 32, 16, 128, 21504, True, 262208), 1024, 6),
    _gpt("gpt2", 12, 768, 12),
    _gpt("gpt2-medium", 24, 1024, 16),
    _gpt("gpt2-large", 36, 1280, 20),
    _gpt("gpt2-xl", 48, 1600, 25),
    _gpt("gpt3-175b", 96, 12288, 96),
)

# Other names of the same shape.
_ALIASES = {
    "llama-3-8b": "llama-3.1-8b",
    "llama-3-70b": "llama-3.1-70b",
    "llama-3.3-70b": "llama-3.1-70b",
    "llama-3-405b": "llama-3.1-405b",
    "deepseek-v3-671b": "deepseek-v3",
    "deepseek-v3.1": "deepseek-v3",
    "deepseek-r1": "deepseek-v3",
    "gpt2-124m": "gpt2",
    "gpt2-small": "gpt2",
    "gpt3": "gpt3-175b",
    "gpt-175b": "gpt3-175b",
}
# Four digits are a release's date, as in `Qwen3-4B-Instruct-2507`.
_VARIANT = re.compile(r"([-_ ](instruct|thinking|it|pt|chat|base|hf|lora|fp8|bf16|v0\.\d|\d{4}))+$")


def _letters(name: str) -> str:
    stem = _VARIANT.sub("", name.lower().strip().rstrip("/").rpartition("/")[2][:200])
    return re.sub(r"[^a-z0-9]", "", stem).removeprefix("meta")


def _billions(name: str) -> str | None:
    """A size that stands as a word of its own, and so is not the tail of `1_7b`."""
    match = re.search(r"[- ](\d+(?:\.\d+)?)b\b", name.lower().rpartition("/")[2][:200])
    return match[1] if match else None


_BY_LETTERS = {_letters(model.name): model for model in PRESETS}
_BY_LETTERS |= {_letters(alias): _BY_LETTERS[_letters(name)] for alias, name in _ALIASES.items()}


def find_preset(name: str) -> Model | None:
    """`llama31_8b`, `Llama-3.1-8B` and `meta-llama/Meta-Llama-3.1-8B-Instruct` are one name."""
    preset = _BY_LETTERS.get(_letters(name))
    # Without their separators, `qwen3-17b` and `qwen3-1.7b` are spelt alike.
    sizes = {_billions(name), _billions(preset.name) if preset else None} - {None}
    return preset if len(sizes) < 2 else None
