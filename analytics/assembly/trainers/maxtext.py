"""MaxText: the year that its lines lack, and its model's shape."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from flopledger.analytics.assembly import step_lines
from flopledger.analytics.assembly.log_facts import Fact, of_kind
from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.assembly.step_lines import Dialect, Timer, whole
from flopledger.analytics.assembly.trainers.settings import complete_at, config_text, sizes, take
from flopledger.core.facts import Kind

_DIALECT = Dialect("maxtext", Timer.LAST_LAP, saves_end_silently=True)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_SAME_RUN = timedelta(days=60)
_NO_YEAR = "The log's dates have no year, so it cannot be matched with other inputs by time."
_SHAPE = {
    "emb_dim": "hidden_size",
    "num_decoder_layers": "num_hidden_layers",
    "num_query_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "sliding_window_size": "sliding_window",
    "mtp_num_layers": "num_nextn_predict_layers",
}
_EXPERTS = {"num_experts": "num_experts", "num_experts_per_tok": "num_experts_per_tok"}
_DEEPSEEK = {
    "shared_experts": "n_shared_experts",
    "first_num_dense_layers": "first_k_dense_replace",
    **{name: name for name in ("q_lora_rank", "kv_lora_rank")},
    **{name: name for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")},
}
_MODEL_TYPES = {
    "default": "llama",
    "llama2": "llama",
    "gpt3": "gpt2",
    "deepseek": "deepseek_v3",
    "gemma3": "gemma3_text",
}


def attempts(facts: Sequence[Fact]) -> list[Attempt]:
    times_us, has_year = _line_times_us(facts)
    found = step_lines.attempts(list(_with_times(facts, times_us)), _DIALECT)
    is_stamped_in_full = any(step["time_us"] for step in of_kind(facts, Kind.STEP))
    for attempt in found:
        stated = take(attempt, "maxtext")
        attempt.settings |= _common_settings(stated)
        complete_at(attempt, whole(stated, "steps"))
        if times_us and not has_year and not is_stamped_in_full:
            attempt.is_dated = False
            attempt.notes.append(_NO_YEAR)
    return found


def _line_times_us(facts: Sequence[Fact]) -> tuple[dict[int, int], bool]:
    """Each date takes the year that puts it nearest the one before; any full date seeds them."""
    yearless = {f["line"]: _moment(int(f["value"])) for f in of_kind(facts, Kind.YEARLESS_CLOCK)}
    if not yearless:
        return {}, False
    near = first = next(iter(yearless.values()))
    dated = (_moment(fact["time_us"]) for fact in facts if fact["time_us"])
    seed = next((one for one in dated if abs(_nearest(first, one) - one) < _SAME_RUN), None)
    # With no seed, 2001 has no leap day to add to a run that shows none.
    near = seed or _nearest(first, datetime(2001, 7, 1, tzinfo=UTC))
    times_us = {}
    for line, moment in yearless.items():
        near = _nearest(moment, near)
        times_us[line] = (near - _EPOCH) // _MICROSECOND
    return times_us, seed is not None


def _moment(time_us: int) -> datetime:
    return _EPOCH + time_us * _MICROSECOND


def _nearest(moment: datetime, near: datetime) -> datetime:
    candidates = []
    for year in (near.year - 1, near.year, near.year + 1):
        with suppress(ValueError):  # 29 February
            candidates.append(moment.replace(year=year))
    return min(candidates, key=lambda one: abs(one - near), default=near)


def _with_times(facts: Sequence[Fact], times_us: dict[int, int]) -> Iterator[Fact]:
    for fact in facts:
        if fact["kind"] == Kind.YEARLESS_CLOCK:
            yield fact | {"kind": Kind.CLOCK, "time_us": times_us[fact["line"]]}
        elif fact["kind"] != Kind.SETTING and not fact["time_us"]:
            yield fact | {"time_us": times_us.get(fact["line"])}
        else:
            yield fact


def _word(printed: str) -> str:
    """`DecoderBlockType.QWEN3` and `qwen3` are one."""
    return printed.rpartition(".")[2].lower()


def _common_settings(stated: dict[str, str]) -> dict[str, str]:
    names = {"max_target_length": "seq_len", "global_batch_size_to_train_on": "global_batch"}
    settings = {new: stated[old] for old, new in names.items() if old in stated}
    quantization = _word(stated.get("quantization", "")).replace("none", "")
    if precision := quantization or _word(stated.get("dtype", "")):
        settings["precision"] = "fp8" if "fp8" in precision else precision
    if (policy := stated.get("remat_policy", "none")) != "none":
        settings["recompute"] = "full" if policy == "full" else "selective"
    if "decoder_block" in stated:
        settings["model_config"] = _config(stated)
    if stated.get("model_name", "default") != "default":
        settings["model"] = stated["model_name"]
    return settings


def _config(stated: dict[str, str]) -> str:
    block = _word(stated["decoder_block"])
    model_type = _MODEL_TYPES.get(block, block)
    shape = {name: size for name, size in sizes(stated, _SHAPE).items() if size}
    if (whole(stated, "num_experts") or 1) > 1:
        shape |= sizes(stated, _EXPERTS | (_DEEPSEEK if block == "deepseek" else {}))
        if block in ("deepseek", "qwen3_moe"):
            shape |= sizes(stated, {"moe_mlp_dim": "moe_intermediate_size"})
        model_type = "mixtral" if model_type in ("llama", "mistral") else model_type
    elif model_type == "llama" and "," not in stated.get("mlp_activations", ","):
        model_type = "gpt2"  # one activation, so no gate
    return config_text(model_type, shape)
