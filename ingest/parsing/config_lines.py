"""The `name: value` lines in which NeMo and Megatron-Bridge print their configuration."""

import re
from collections.abc import Iterator

from flopledger.core.models import MEGATRON_MODEL_ARGUMENTS
from flopledger.ingest.parsing.logs import setting
from flopledger.ingest.reading import Fact

NAMES = MEGATRON_MODEL_ARGUMENTS | {
    *("gated_linear_unit", "activation", "num_moe_experts", "moe_router_topk", "peft_scheme"),
    *("seq_length", "encoder_seq_length", "global_batch_size", "override_vocab_size"),
    *("bf16", "fp16", "fp8", "fp4", "precision", "log_interval"),
    *("recompute_granularity", "activations_checkpoint_granularity", "data_parallel_size"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
}
_NAME = re.compile(r"  ([a-z]\w{2,40}+):(?= |$)")
_ADAPTERS = re.compile(r"Adding lora to: |_target_: \S*peft\S*LoRA|Registered PEFT pre-wrap hook")
_PLAIN_VALUE = re.compile(r"[\w.\[\](), -]{1,400}")
_SPELLINGS = {"null": "None", "true": "True", "false": "False", "[]": "None"}


def config_setting(name: str, value: object) -> Fact:
    """Such a line could be any program's, so the name is kept apart from the common ones."""
    text = str(value).strip("'\"")
    text = _SPELLINGS.get(text, text)
    return setting(f"config.{name}", text if _PLAIN_VALUE.fullmatch(text) else "given")


def parse_line(text: str) -> Iterator[Fact]:
    if len(text) > 1000:
        return
    if ("lora" in text or "peft" in text or "PEFT" in text) and _ADAPTERS.search(text):
        yield config_setting("peft_scheme", "lora")
    elif "(vs Mcore MLATransformerConfig)" in text:
        # Bridge's summary leaves out defaults, and for this class the switch is one.
        yield config_setting("multi_latent_attention", True)
    elif (match := _NAME.search(text)) and match[1] in NAMES:
        value = text[match.end() :].partition("  (Mcore default: ")[0].strip()
        yield config_setting(match[1], value or "a list on later lines")
