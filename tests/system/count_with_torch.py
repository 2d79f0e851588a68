"""Runs in PyTorch's environment: train each case of standard input for one step, and measure it."""

import json
import sys

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM


class Adapted(torch.nn.Module):
    def __init__(self, frozen, rank):
        super().__init__()
        self.frozen = frozen
        self.down = torch.nn.Linear(frozen.in_features, rank, bias=False)
        self.up = torch.nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


def add_adapters(model, rank, blocks):
    model.requires_grad_(False)
    model.enable_input_require_grads()
    for layer in model.model.layers:
        for block in (getattr(layer, name) for name in blocks):
            for name, child in list(block.named_children()):
                if isinstance(child, torch.nn.Linear):
                    setattr(block, name, Adapted(child, rank))


def measure(case):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**case["config"])
    # The eager kernels are plain matrix products, which the counter sees in full.
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    tokens = torch.randint(3, config.vocab_size, (1, case["seq_len"]))
    with torch.no_grad():
        weights = model.eval()(tokens, output_attentions=True, use_cache=False).attentions
    keys = [(layer[0, 0] > 0).sum().item() / case["seq_len"] for layer in weights]
    if "lora_rank" in case:
        add_adapters(model, case["lora_rank"], case["lora_blocks"])
    if case.get("recompute"):
        model.gradient_checkpointing_enable({"use_reentrant": True})
    with FlopCounterMode(display=False) as counter:
        model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return {
        "flops_per_token": counter.get_total_flops() / case["seq_len"],
        "keys_by_layer": keys,
        "saved_config": config.to_json_string(),
    }


def measure_or_explain(case):
    try:
        return measure(case)
    except Exception as error:
        return {"error": repr(error)}


torch.set_num_threads(1)
print(json.dumps({name: measure_or_explain(case) for name, case in json.load(sys.stdin).items()}))
