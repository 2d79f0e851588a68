"""Megatron-LM, Megatron-DeepSpeed, Megatron-Bridge and NeMo, which name their settings alike."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from flopledger.analytics.assembly import step_lines
from flopledger.analytics.assembly.log_facts import Fact, of_kind
from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.assembly.step_lines import Dialect, Timer, whole
from flopledger.analytics.assembly.torn_lines import mend
from flopledger.analytics.assembly.trainers.settings import take
from flopledger.core.facts import Kind
from flopledger.core.frames import US_PER_S
from flopledger.core.models import MEGATRON_MODEL_ARGUMENTS, is_set

_COMMON_NAMES = {"world_size": "gpus", "seq_length": "seq_len", "global_batch_size": "global_batch"}
_PRECISION_ARGUMENTS = ("fp4", "fp8", "fp8_hybrid", "fp8_e4m3", "bf16", "fp16")
_CONFIG_NAMES = {
    "num_moe_experts": "num_experts",
    "override_vocab_size": "vocab_size",
    "encoder_seq_length": "seq_length",
    "activations_checkpoint_granularity": "recompute_granularity",
}
_DEGREES = ("tensor_model", "pipeline_model", "context", "data")
_ROLLING_STEPS = 5


def attempts(facts: Sequence[Fact]) -> list[Attempt]:
    is_deepspeed = any(
        fact["value"] == "deepspeed" or (fact["name"], fact["value"]) == ("deepspeed", "True")
        for fact in facts
    )
    dialect = Dialect("megatron_deepspeed" if is_deepspeed else "megatron", marks_loop_start=True)
    return _described(mend(facts), dialect)


def nemo_attempts(facts: Sequence[Fact]) -> list[Attempt]:
    return _described(_without_rolling_mean(facts), Dialect("nemo", Timer.STEP_ALONE))


def tensorboard_attempts(facts: Sequence[Fact]) -> list[Attempt]:
    """Of these trainers only Megatron writes its arguments there; the rest need only the steps."""
    is_nemo = any((fact["name"], fact["value"]) == ("trainer", "nemo") for fact in facts)
    found = _described(_without_rolling_mean(facts) if is_nemo else facts, Dialect("tensorboard"))
    for attempt in found:
        attempt.notes.append(
            "TensorBoard records no checkpoint or failure, so a slow save can count as a stall: "
            "add the trainer's text log."
        )
    return found


def _described(facts: Sequence[Fact], dialect: Dialect) -> list[Attempt]:
    found = step_lines.attempts(facts, dialect)
    is_one_model = _is_one_model(facts)
    for attempt in found:
        config = take(attempt, "config")
        if config and "hidden_size" not in attempt.settings:
            attempt.settings = _as_arguments(config, is_one_model) | attempt.settings
        attempt.settings = _with_common_names(attempt.settings)
    return found


def _with_common_names(arguments: dict[str, str]) -> dict[str, str]:
    settings = {_COMMON_NAMES.get(name, name): value for name, value in arguments.items()}
    if stated := [name for name in _PRECISION_ARGUMENTS if is_set(arguments.get(name))]:
        settings["precision"] = stated[0].partition("_")[0]
    if arguments.get("checkpoint_activations") == "True":
        settings["recompute"] = "full"
    elif arguments.get("recompute_granularity") in ("full", "selective"):
        settings["recompute"] = arguments["recompute_granularity"]
    return settings


def _is_one_model(facts: Sequence[Fact]) -> bool:
    """A printed config's nesting is lost, so a vision tower's sizes would mix with the rest."""
    values = defaultdict(set)
    for fact in of_kind(facts, Kind.SETTING):
        if fact["name"] in ("config.hidden_size", "config.num_layers") and is_set(fact["value"]):
            values[fact["name"]].add(fact["value"])
    return all(len(seen) == 1 for seen in values.values())


def _as_arguments(config: dict[str, str], is_one_model: bool) -> dict[str, str]:
    """NeMo's and Megatron-Bridge's configuration, as Megatron-LM would print it."""
    arguments = {_CONFIG_NAMES.get(n, n): value for n, value in config.items() if value != "None"}
    is_gated = is_set(arguments.get("gated_linear_unit")) or "glu" in config.get("activation", "")
    arguments["swiglu"] = str(is_gated)
    arguments["group_query_attention"] = str("num_query_groups" in arguments)
    if "num_experts" in arguments:
        arguments.setdefault("moe_router_topk", "2")  # Bridge's summary leaves out defaults
    if precision := {"16": "fp16", "bf16": "bf16"}.get(config.get("precision", "").split("-")[0]):
        arguments["precision"] = precision
    else:
        arguments.pop("precision", None)
    if whole(arguments, "data_parallel_size"):
        degrees = [whole(arguments, f"{name}_parallel_size") or 1 for name in _DEGREES]
        arguments["gpus"] = str(math.prod(degrees))
    if config.get("peft_scheme") in ("lora", "qlora"):
        arguments["lora"] = "True"
    if is_one_model:
        return arguments
    return {n: value for n, value in arguments.items() if n not in MEGATRON_MODEL_ARGUMENTS}


def _without_rolling_mean(facts: Sequence[Fact]) -> list[Fact]:
    """NeMo can print the mean of its last five steps, which spreads a slow first step over five."""
    timers_s = [f["duration_s"] for f in of_kind(facts, Kind.STEP) if f["duration_s"]]
    usual_s = median(timers_s or [0])
    settled = []
    before: Fact | None = None
    nth = 0
    for fact in facts:
        if fact["kind"] == Kind.LAUNCH:
            before = None
        if fact["kind"] != Kind.STEP or not fact["duration_s"]:
            settled.append(fact)
            continue
        if before and fact["step"] == before["step"]:
            settled.append(fact)
            continue
        nth = nth + fact["step"] - before["step"] if before and fact["step"] > before["step"] else 1
        own_s = fact["duration_s"]
        if before and nth > 1 and (fact["time_us"] or 0) % US_PER_S:
            own_s = None  # fine timestamps are the better measure
        elif before and 1 < nth <= _ROLLING_STEPS and fact["step"] == before["step"] + 1:
            unrolled_s = nth * own_s - (nth - 1) * before["duration_s"]
            if own_s > 1.2 * usual_s and 0.5 * usual_s < unrolled_s < own_s:
                own_s = unrolled_s
        before = fact
        settled.append(fact | {"duration_s": own_s})
    return settled
