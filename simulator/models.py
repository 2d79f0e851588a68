"""The models that simulated jobs train. Their shapes set compute times and message sizes."""

from dataclasses import dataclass

from flopledger.simulator.layout import Layout

SEQ_LEN = 8192
_HEAD_SIZE = 128
_KV_HEADS = 8


@dataclass(frozen=True)
class Model:
    name: str
    layers: int
    hidden: int
    ffn: int
    vocabulary: int
    experts: int = 0
    top_k: int = 1

    @property
    def kv_size(self) -> int:
        return 2 * _KV_HEADS * _HEAD_SIZE

    @property
    def embedding_params(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def mlp_params(self) -> int:
        """Of one expert, through all layers."""
        return self.layers * 3 * self.hidden * self.ffn

    @property
    def attention_params(self) -> int:
        return self.layers * self.hidden * (2 * self.hidden + self.kv_size)

    @property
    def dense_params(self) -> int:
        mlp = 0 if self.experts else self.mlp_params
        return self.attention_params + mlp + 2 * self.embedding_params

    @property
    def flops_per_token(self) -> float:
        used = self.attention_params + self.top_k * self.mlp_params + self.embedding_params
        return 6 * used + 6 * self.layers * self.hidden * SEQ_LEN

    @property
    def megatron_arguments(self) -> dict[str, object]:
        sparse = {"num_experts": self.experts, "moe_router_topk": self.top_k}
        return {
            "bf16": True,
            "ffn_hidden_size": self.ffn,
            "group_query_attention": True,
            "hidden_size": self.hidden,
            "kv_channels": _HEAD_SIZE,
            "num_attention_heads": self.hidden // _HEAD_SIZE,
            "num_layers": self.layers,
            "num_query_groups": _KV_HEADS,
            "padded_vocab_size": self.vocabulary,
            "seq_length": SEQ_LEN,
            "swiglu": True,
            **(sparse if self.experts else {}),
        }


LLAMA_8B = Model("llama-3.1-8b", 32, 4096, 14336, 128256)
LLAMA_70B = Model("llama-3.1-70b", 80, 8192, 28672, 128256)
MIXTRAL = Model("mixtral-8x7b", 32, 4096, 14336, 32000, experts=8, top_k=2)


def model_for(layout: Layout) -> Model:
    if layout.expert > 1:
        return MIXTRAL
    return LLAMA_70B if layout.tensor * layout.pipeline >= 8 else LLAMA_8B
