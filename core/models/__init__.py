"""Shapes of transformers, from presets, Hugging Face configs and Megatron's arguments."""

from flopledger.core.models.hugging_face import from_hugging_face
from flopledger.core.models.megatron import (
    MEGATRON_IDENTITY_ARGUMENTS,
    MEGATRON_MODEL_ARGUMENTS,
    from_megatron,
    is_set,
)
from flopledger.core.models.presets import PRESETS, find_preset
from flopledger.core.models.shape import Experts, Latent, Model, Window

__all__ = [
    "MEGATRON_IDENTITY_ARGUMENTS",
    "MEGATRON_MODEL_ARGUMENTS",
    "PRESETS",
    "Experts",
    "Latent",
    "Model",
    "Window",
    "find_preset",
    "from_hugging_face",
    "from_megatron",
    "is_set",
]
