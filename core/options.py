"""What a user supplies because the files lack it."""

import json
from dataclasses import dataclass, replace
from typing import Self

PRECISIONS = ("tf32", "bf16", "fp16", "fp8", "fp4")
ATTENTION_RULES = ("causal", "full", "none")
RECOMPUTE_RULES = ("full", "selective", "none")
DATE_ORDERS = ("dmy", "mdy")
DECIMAL_MARKS = ("comma", "point")
LORA_TARGETS = ("attention", "all")
ANNOTATION = "annotation"
"""The format of a stream that holds only options, for the job that its path names."""
LABELS = ("run", "provider", "team", "user", "total_steps")


@dataclass(frozen=True)
class Options:
    """One field for each flag of the same name. An import stores them with each of its streams."""

    job: str | None = None
    gpu: str | None = None
    gpus: int | None = None
    model: str | None = None
    model_config: str | None = None
    """The text of the `config.json` that `--model` named, so that the file may go away."""
    params: float | None = None
    flops_per_token: float | None = None
    seq_len: int | None = None
    packed_lengths: tuple[int, ...] | None = None
    global_batch: int | None = None
    precision: str | None = None
    attention: str | None = None
    recompute: str | None = None
    mtp: int | None = None
    lora: bool | None = None
    lora_rank: int | None = None
    lora_targets: str | None = None
    peak_tflops: float | None = None
    custom_gpus: str | None = None
    """The settings file's `[[custom_gpu]]` tables, as JSON."""
    price: float | None = None
    tz: str | None = None
    columns: str | None = None
    date_order: str | None = None
    decimal_mark: str | None = None
    run: str | None = None
    provider: str | None = None
    team: str | None = None
    user: str | None = None
    total_steps: int | None = None

    @property
    def for_reading(self) -> tuple[str | None, ...]:
        """Those that change what is read from a file."""
        return self.tz, self.columns, self.date_order, self.decimal_mark

    def over(self, other: Self) -> Self:
        """These options, with `other` filling the gaps."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        # A newer way to count FLOPs replaces the older ones that would outrank it.
        if self.model is not None:
            given |= {"model_config": self.model_config, "params": self.params}
        if self.model is not None or self.params is not None:
            given["flops_per_token"] = self.flops_per_token
        return replace(other, **given)

    def to_json(self) -> str:
        return json.dumps({k: v for k, v in vars(self).items() if v is not None}, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        if "packed_lengths" in stored:
            stored["packed_lengths"] = tuple(stored["packed_lengths"])
        return cls(**stored)
