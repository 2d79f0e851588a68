"""The sizes of a decoder-only transformer that decide its FLOPs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flopledger.core.errors import ModelError

_MAX_LAYERS = 100_000


@dataclass(frozen=True)
class Experts:
    layers: int
    count: int
    active: int
    width: int
    shared_width: int = 0
    """Of all shared experts together."""


@dataclass(frozen=True)
class Latent:
    """Multi-latent attention. Queries are not compressed when `q_rank` is 0."""

    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int

    @property
    def qk_dim(self) -> int:
        return self.nope_dim + self.rope_dim


@dataclass(frozen=True)
class Window:
    layers: int
    keys: int
    is_chunked: bool = False
    """A token sees its own block of `keys` tokens, rather than the `keys` before it."""


@dataclass(frozen=True)
class Model:
    name: str = field(compare=False)
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    """Of the layers that have no experts."""
    gated_mlp: bool
    vocab: int
    experts: Experts | None = None
    latent: Latent | None = None
    window: Window | None = None
    mtp_modules: int = 0
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if self.experts and self.experts.active > self.experts.count:
            raise ModelError(
                f"the model sends a token to {self.experts.active} experts, "
                f"but has only {self.experts.count}"
            )
        if not self.head_dim:
            raise ModelError(f"the model has {self.heads} heads in a hidden size of {self.hidden}")


def size(values: Mapping[str, Any], *names: str, default: int | None = None, least: int = 1) -> int:
    """The first of `names` that is stated."""
    for name in names:
        value = values.get(name)
        if value in (None, "None"):
            continue
        text = str(value).removesuffix(".0")
        if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) < least:
            kind = "positive whole number" if least else "whole number"
            raise ModelError(f"the model's {name} is {value!r:.40}, not a {kind}")
        return int(text)
    if default is None:
        raise ModelError(f"the model's {names[0]} is not stated")
    return default


def optional_size(values: Mapping[str, Any], *names: str) -> int:
    """0 when the feature is absent or off."""
    return size(values, *names, default=0, least=0)


def layer_count(values: Mapping[str, Any], *names: str) -> int:
    if (layers := size(values, *names)) > _MAX_LAYERS:
        raise ModelError(f"the model's {names[0]} is {layers:,}, which is too many to be true")
    return layers
