"""Model FLOPs of a dense transformer: matrix multiplications only, with no recomputation."""

from flopledger.core.models import Model

# Forward costs 2 FLOPs for each weight and token, and backward 4.
_FLOPS_PER_WEIGHT = 6
_SHARE_OF_KEYS = {"causal": 0.5, "full": 1.0, "none": 0.0}


def flops_per_token(model: Model, seq_len: int, attention: str = "causal") -> float:
    projections = 2 * model.hidden * model.head_dim * (model.heads + model.kv_heads)
    mlp = (3 if model.gated_mlp else 2) * model.hidden * model.mlp_width
    # The input embedding is a lookup, so the vocabulary counts once, tied or not.
    weights = model.layers * (projections + mlp) + model.hidden * model.vocab
    # Each key is met twice: once for its score and once for its value.
    scores = model.layers * 2 * model.heads * model.head_dim * seq_len * _SHARE_OF_KEYS[attention]
    return _FLOPS_PER_WEIGHT * (weights + scores)
