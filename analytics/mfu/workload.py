"""Settle how one attempt's FLOPs are counted, from the flags and what its inputs state."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from flopledger.analytics.mfu.flops import (
    FULL_RECOMPUTE,
    SELECTIVE_RECOMPUTE,
    Lora,
    Part,
    Recompute,
    Workload,
)
from flopledger.analytics.settings import SIDE_CONFIG, trainer_of, whole_setting
from flopledger.core.errors import ArchitectureError, ModelError
from flopledger.core.models import Model, find_preset, from_hugging_face, from_megatron, is_set
from flopledger.core.options import Options

Settings = Mapping[str, str]

_REMEDY = "--flops-per-token, or --params with the parameters that one token passes through"
# Their count of parameters is of a dense model with one embedding, or is the user's own choice.
_COUNTS_ACTIVE_PARAMETERS = ("llmc", "nanogpt", "logpattern")
_TRAINERS_WITHOUT_MTP = ("trainerstate", "torchtitan")
_MEGATRON_MODULES = {
    "core_attn": SELECTIVE_RECOMPUTE.parts,
    "mlp": {Part.MLP},
    "moe": {Part.EXPERTS, Part.SHARED_EXPERTS},
    "shared_experts": {Part.SHARED_EXPERTS},
}


@dataclass
class Count:
    """The FLOPs of one token, and how they were arrived at."""

    source: str
    flops_per_token: float
    rule: str
    workload: Workload | None = None
    """None when the user gave the FLOPs outright."""
    recompute: str | None = None
    hardware_flops_per_token: float | None = None
    """With recomputation; None when there is none, or its extent is unknown."""
    notes: list[str] = field(default_factory=list)

    @property
    def attention(self) -> str | None:
        return self.workload.attention if self.workload else None


def count_flops(settings: Settings, options: Options) -> Count:
    """Raises a `ModelError` that names the flag to pass."""
    recompute = options.recompute or _logged_recompute(settings)
    if options.flops_per_token:
        count = Count("--flops-per-token", options.flops_per_token, "as given")
    elif (stated := _stated_flops(settings)) and not (options.model or options.params):
        count = Count("the trainer's flops_per_token", stated, "as given")
    else:
        count = _from_shape(settings, options, recompute)
    if recompute in (None, "none"):
        return count
    count.recompute = recompute
    if count.workload and count.workload.recompute:
        extra = count.workload.recomputed_flops_per_token()
        count.hardware_flops_per_token = count.flops_per_token + extra
    elif recompute == "full":
        # One more forward pass, which is a third of the whole.
        count.hardware_flops_per_token = count.flops_per_token * 4 / 3
    else:
        count.notes.append(
            "The job recomputes selectively, but no input says how much, so there is no HFU."
        )
    return count


def _stated_flops(settings: Settings) -> float | None:
    try:
        stated = float(settings.get("flops_per_token", 0))
    except ValueError:
        return None
    return stated if 0 < stated < 1e18 else None


def _from_shape(settings: Settings, options: Options, recompute: str | None) -> Count:
    model, parameters = _model_or_parameters(settings, options)
    notes = list(model.notes if model else ())
    attention = options.attention or "causal"
    seq_len = options.seq_len or whole_setting(settings, "seq_len")
    lengths = options.packed_lengths or ((seq_len,) if seq_len else ())
    if model is None:
        attention = "none"
        notes.append(
            "FLOPs come from a count of parameters, as if every token passed through all of them. "
            "That leaves out attention, which weighs most in long sequences; --model adds it."
        )
    elif not lengths and attention != "none":
        raise ModelError("no input gives the sequence length: pass --seq-len")
    elif options.mtp is not None:
        model = replace(model, mtp_modules=options.mtp)
    elif trainer_of(settings) in _TRAINERS_WITHOUT_MTP:
        model = replace(model, mtp_modules=0)
    if seq_len and options.packed_lengths:
        # A longer document is cut where its sequence ends.
        lengths = tuple(min(length, seq_len) for length in lengths)
    elif is_set(settings.get("reset_attention_mask")) and attention != "none":
        notes.append(
            "Attention stops at the ends of documents, but is counted over whole sequences, "
            "which overstates MFU; pass --packed-lengths."
        )
    workload = Workload(model, lengths, attention, parameters, _lora(settings, options))
    workload = replace(workload, recompute=_recomputed(recompute, settings, options, model))
    source = model.name if model else ""
    if parameters:
        source = f"{parameters:,.0f} parameters" + (f" and {source}" if source else "")
    rule = _rule(workload, is_packed=bool(options.packed_lengths))
    return Count(source, workload.flops_per_token(), rule, workload, notes=notes)


def _model_or_parameters(settings: Settings, options: Options) -> tuple[Model | None, float | None]:
    try:
        return find_model(settings, options), options.params
    except ModelError as error:
        if options.params:
            return None, options.params
        if isinstance(error, ArchitectureError):
            raise ArchitectureError(f"{error}: pass {_REMEDY}") from None
        total = whole_setting(settings, "parameters", digits=15)
        embedding = whole_setting(settings, "embedding_parameters", digits=15) or 0
        is_active = trainer_of(settings) in _COUNTS_ACTIVE_PARAMETERS
        # A total says nothing of a sparse model's work.
        if total and total > embedding and is_active:
            return None, total - embedding
        logged = f" (the log counts {total:,} in all)" if total else ""
        raise ModelError(
            f"{error}: pass --model with a preset or a config.json, or {_REMEDY}{logged}"
        ) from None


def find_model(settings: Settings, options: Options) -> Model:
    """A flag comes first, then the shape that the trainer printed, a name, and a file nearby."""
    if options.model_config:
        return from_hugging_face(options.model_config)
    if options.model and (preset := find_preset(options.model)):
        return preset
    name = settings.get("model")
    preset = find_preset(name) if name else None
    try:
        if "model_config" in settings:
            printed = from_hugging_face(settings["model_config"])
            return replace(printed, name=name or printed.name)
        if "hidden_size" in settings:
            return from_megatron(settings)
    except ModelError as error:
        if isinstance(error, ArchitectureError) or not (preset or SIDE_CONFIG in settings):
            raise
    if preset:
        return preset
    if SIDE_CONFIG in settings:
        return from_hugging_face(settings[SIDE_CONFIG])
    raise ModelError(
        f"there is no preset for the model {name!r}" if name else "no input names the model"
    )


def _lora(settings: Settings, options: Options) -> Lora | None:
    name = options.model if options.model and not options.model_config else settings.get("model")
    rank = options.lora_rank or whole_setting(settings, "lora_rank") or 0
    signs = (rank, options.lora_targets, is_set(settings.get("lora")))
    is_on = any(signs) or bool(re.search(r"[-_ ]lora$", (name or "").lower()))
    if not (is_on if options.lora is None else options.lora):
        return None
    return Lora(rank, on_mlp=options.lora_targets == "all")


def _logged_recompute(settings: Settings) -> str | None:
    if is_set(settings.get("checkpoint_activations")):
        return "full"
    for name in ("recompute_granularity", "recompute"):
        if settings.get(name) in ("full", "selective"):
            return settings[name]
    return "selective" if is_set(settings.get("moe_layer_recompute")) else None


def _recomputed(
    kind: str | None, settings: Settings, options: Options, model: Model | None
) -> Recompute | None:
    """None when nothing is recomputed, or when what is cannot be told."""
    if kind == "full":
        share = 1.0 if options.recompute or not model else _share_of_layers(settings, model)
        return FULL_RECOMPUTE._replace(share=share)
    if kind != "selective" or model is None:
        return None
    if options.recompute:
        return SELECTIVE_RECOMPUTE
    if not {"recompute_granularity", "moe_layer_recompute"} & settings.keys():
        # Only in Megatron does the word say what is recomputed.
        return None
    modules = ["moe"] if is_set(settings.get("moe_layer_recompute")) else []
    if settings.get("recompute_granularity") == "selective":
        listed = settings.get("recompute_modules")
        modules += re.findall(r"\w+", listed) if listed and is_set(listed) else ["core_attn"]
    return Recompute(frozenset(p for name in modules for p in _MEGATRON_MODULES.get(name, ())))


def _share_of_layers(settings: Settings, model: Model) -> float:
    """Megatron's `block` method recomputes only so many layers of each pipeline stage."""
    each = whole_setting(settings, "recompute_num_layers")
    if settings.get("recompute_method") != "block" or not each:
        return 1.0
    stages = whole_setting(settings, "pipeline_model_parallel_size") or 1
    stages *= whole_setting(settings, "virtual_pipeline_model_parallel_size") or 1
    return min(each * stages / model.layers, 1.0)


def _rule(workload: Workload, *, is_packed: bool) -> str:
    model, attention = workload.model, workload.attention
    parts = [f"{'no' if attention == 'none' else attention} attention"]
    if is_packed and attention != "none":
        parts[0] += " within packed documents"
    if model and model.window and attention == "causal":
        kind = "chunks" if model.window.is_chunked else "a window"
        parts.append(f"{kind} of {model.window.keys:,} in {model.window.layers} layers")
    if model and model.mtp_modules and not workload.parameters:
        parts.append(f"{model.mtp_modules} MTP module{'s' * (model.mtp_modules > 1)}")
    if lora := workload.lora:
        where = "all layers' matrices" if lora.on_mlp else "attention"
        adapters = f"rank {lora.rank} on {where}" if lora.rank and model else "adapters left out"
        parts.append(f"LoRA (frozen weights, {adapters})")
    return ", ".join([*parts, "no recomputation"])
