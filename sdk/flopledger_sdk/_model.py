"""What a trainer holds of its model and its batches, as plain values."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_MAX_VALUE_CHARS = 8192
# Megatron's arguments also hold paths and keys, which are none of our business.
_MEGATRON_SHAPE = re.compile(
    r"layer|hidden|head|query_groups|kv_channels|vocab_size|glu|gated|expert|moe_|lora_rank|topk"
    r"|attention|window|recompute|retro_add|seq_length|mlp_type|parallel_size|hybrid|activations"
    r"|^(bf16|fp16|fp8|fp4)$"
)


def describe_model(model: object) -> dict[str, Any]:
    if model is None:
        return {}
    if isinstance(model, (str, os.PathLike)):
        path = Path(model)
        if not (file := next((p for p in (path, path / "config.json") if p.is_file()), None)):
            return {"model": os.fspath(model)}
        model = json.loads(file.read_bytes())
    config: Any = getattr(model, "config", model)
    if not isinstance(config, Mapping):
        config = config.to_dict() if hasattr(config, "to_dict") else vars(config)
    if "ffn_hidden_size" in config and "model_type" not in _words(config):
        shape = {str(k): str(v) for k, v in config.items() if _MEGATRON_SHAPE.search(str(k))}
        return {"megatron_arguments": shape}
    return {"model_config": _plain(config)}


def token_ids(batch: Any) -> Any:
    """The batch's matrix of sequences by tokens, or None. It reads a shape, never a value."""
    if isinstance(batch, (tuple, list)) and batch:
        batch = batch[0]
    if isinstance(batch, Mapping):
        batch = next((batch[k] for k in ("input_ids", "tokens", "input") if k in batch), None)
    shape = getattr(batch, "shape", ())
    return batch if len(shape) == 2 and "int" in str(getattr(batch, "dtype", "")) else None


def _words(config: Mapping[Any, Any]) -> set[Any]:
    """Megatron has a `model_type` too, but it is an enum."""
    return {name for name, value in config.items() if type(value) is str}


def _plain(config: Mapping[Any, Any]) -> dict[str, Any]:
    """Without what is not JSON, and without tables of labels."""
    kept = {}
    for name, value in config.items():
        try:
            if len(json.dumps(value, allow_nan=False)) <= _MAX_VALUE_CHARS:
                kept[str(name)] = value
        except (TypeError, ValueError):
            if isinstance(value, Mapping):
                kept[str(name)] = _plain(value)
    return kept
