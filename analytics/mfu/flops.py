"""Model FLOPs of one token, term by term. Only matrix multiplications count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from flopledger.core.models import Model, Window

# A multiply-add costs 2 FLOPs forward, 2 for its input's gradient and 2 for its weight's.
_FORWARD, _FROZEN, _TRAINED = 2, 4, 6


class Part(StrEnum):
    PROJECTIONS = "attention projections"
    MLP = "dense MLP"
    EXPERTS = "routed experts"
    SHARED_EXPERTS = "shared experts"
    OUTPUT = "output projection"
    PARAMETERS = "parameters"
    ADAPTERS = "LoRA adapters"
    SCORES = "attention scores"
    MTP_LAYERS = "MTP layers"
    MTP_SCORES = "MTP attention scores"
    MTP_OUTPUT = "MTP output projection"


class Term(NamedTuple):
    part: Part
    multiply_adds: float
    """For each token, going forward: the weights that it passes through, or the same in keys."""
    flops_each: int

    @property
    def flops(self) -> float:
        return self.multiply_adds * self.flops_each


class Lora(NamedTuple):
    rank: int = 0
    """0 when it is unknown, which leaves the adapters out."""
    on_mlp: bool = False


class Recompute(NamedTuple):
    """The parts that run forward a second time, in this share of the layers."""

    parts: frozenset[Part]
    share: float = 1.0


FULL_RECOMPUTE = Recompute(frozenset(Part) - {Part.OUTPUT, Part.MTP_OUTPUT})
SELECTIVE_RECOMPUTE = Recompute(frozenset({Part.SCORES, Part.MTP_SCORES}))


@dataclass(frozen=True)
class Workload:
    """What is trained, and by which rules it is counted."""

    model: Model | None
    lengths: Sequence[int] = ()
    """Of the sequence, or of the documents that are packed into sequences."""
    attention: str = "causal"
    parameters: float | None = None
    """Stands in for the model's weights; only attention then comes from its shape."""
    lora: Lora | None = None
    recompute: Recompute | None = None

    def terms(self) -> list[Term]:
        return [term for term in self._terms() if term.multiply_adds]

    def flops_per_token(self) -> float:
        return float(sum(term.flops for term in self.terms()))

    def recomputed_flops_per_token(self) -> float:
        if not (again := self.recompute):
            return 0.0
        forward = sum(term.multiply_adds for term in self.terms() if term.part in again.parts)
        return _FORWARD * forward * again.share

    def _terms(self) -> Iterator[Term]:
        each = _FROZEN if self.lora else _TRAINED
        if self.parameters:
            yield Term(Part.PARAMETERS, self.parameters, each)
        if not (model := self.model):
            return
        layer_matrices = list(_layer_matrices(model))
        if not self.parameters:
            for part in dict.fromkeys(part for part, *_ in layer_matrices):
                weights = (uses * i * o for p, uses, i, o in layer_matrices if p is part)
                yield Term(part, sum(weights), each)
            # The input embedding is a lookup, so the vocabulary counts once, tied or not.
            yield Term(Part.OUTPUT, model.hidden * model.vocab, each)
        if lora := self.lora:
            adapted = (m for m in layer_matrices if lora.on_mlp or m[0] is Part.PROJECTIONS)
            sides = sum(uses * (i + o) for _, uses, i, o in adapted)
            yield Term(Part.ADAPTERS, lora.rank * sides, _TRAINED)
        yield Term(Part.SCORES, self._score_multiply_adds(model), _TRAINED)
        if model.mtp_modules and not self.parameters:
            yield from self._mtp_terms(model, each)

    def _score_multiply_adds(self, model: Model) -> float:
        """Each key is met twice: once for its score and once for its value."""
        if self.attention == "none":
            return 0
        dims = model.head_dim + (model.latent.v_dim if model.latent else model.head_dim)
        windowed = model.window.layers if model.window else 0
        keys = (model.layers - windowed) * self._mean_keys(None)
        return model.heads * dims * (keys + windowed * self._mean_keys(model.window))

    def _mean_keys(self, window: Window | None) -> float:
        pairs = (
            n * n if self.attention == "full" else _causal_pairs(n, window) for n in self.lengths
        )
        return sum(pairs) / (sum(self.lengths) or 1)

    def _mtp_terms(self, model: Model, each: int) -> Iterator[Term]:
        """A module joins two hidden states, runs one more layer, and projects to the vocabulary."""
        modules = model.mtp_modules
        experts = model.experts and replace(model.experts, layers=modules)
        extra = replace(model, layers=modules, experts=experts, window=None)
        weights = sum(uses * i * o for _, uses, i, o in _layer_matrices(extra))
        weights += modules * 2 * model.hidden**2
        yield Term(Part.MTP_LAYERS, weights, each)
        yield Term(Part.MTP_SCORES, self._score_multiply_adds(extra), _TRAINED)
        yield Term(Part.MTP_OUTPUT, modules * model.hidden * model.vocab, each)


def _causal_pairs(length: int, window: Window | None) -> float:
    """Pairs of a query and a key in one document: the area of its mask."""
    if window is None or window.keys >= length:
        return length * length / 2
    if window.is_chunked:
        chunks, rest = divmod(length, window.keys)
        return (chunks * window.keys**2 + rest**2) / 2
    return length * window.keys - window.keys**2 / 2


def _layer_matrices(model: Model) -> Iterator[tuple[Part, int, int, int]]:
    """Each weight matrix in the layers: its part, a token's passes through it, and its sides."""
    for inputs, outputs in _attention_matrices(model):
        yield Part.PROJECTIONS, model.layers, inputs, outputs
    matrices = 3 if model.gated_mlp else 2
    experts = model.experts
    dense_layers = model.layers - (experts.layers if experts else 0)
    yield Part.MLP, matrices * dense_layers, model.hidden, model.mlp_width
    if experts:
        uses = matrices * experts.layers
        yield Part.EXPERTS, uses * experts.active, model.hidden, experts.width
        if experts.shared_width:
            yield Part.SHARED_EXPERTS, uses, model.hidden, experts.shared_width


def _attention_matrices(model: Model) -> list[tuple[int, int]]:
    hidden, heads = model.hidden, model.heads
    if not (latent := model.latent):
        queries, keys = heads * model.head_dim, model.kv_heads * model.head_dim
        return [(hidden, queries), (hidden, keys), (hidden, keys), (queries, hidden)]
    queries = heads * latent.qk_dim
    q_rank = latent.q_rank
    return [
        *([(hidden, q_rank), (q_rank, queries)] if q_rank else [(hidden, queries)]),
        (hidden, latent.kv_rank + latent.rope_dim),
        (latent.kv_rank, heads * (latent.nope_dim + latent.v_dim)),
        (heads * latent.v_dim, hidden),
    ]
