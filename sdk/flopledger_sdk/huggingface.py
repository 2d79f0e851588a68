"""A callback for Hugging Face's `Trainer`."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from flopledger_sdk._callbacks import Loop
from flopledger_sdk._run import Run
from flopledger_sdk._warnings import harmless

__all__ = ["FlopledgerCallback"]


class FlopledgerCallback(TrainerCallback):  # type: ignore[misc]
    """`Trainer(..., callbacks=[FlopledgerCallback("llama-8b")])`. The keywords are those of `Run`.

    The model, the precision and the tokens are taken from the trainer.
    """

    def __init__(self, name: str, **run_keywords: Any) -> None:
        self._name, self._keywords = name, run_keywords
        self._loop: Loop | None = None
        self._hook: Any = None
        self._tokens_seen = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        # The trainer has no hook for an exception, so an open run is one that it broke off.
        self._close(RuntimeError("training began again before it had ended"))
        model = named.get("model")
        precision = "bf16" if args.bf16 else "fp16" if args.fp16 else None
        found = {"model": getattr(model, "config", None), "precision": precision}
        with harmless("follow the Trainer"):
            self._loop = loop = Loop(Run(self._name, **{**found, **self._keywords}))
            self._tokens_seen = state.num_input_tokens_seen
            if state.global_step:
                loop.finished("restore", state.global_step)
            # Under torch.compile a hook would break the graph.
            if model is not None and not (args.torch_compile or hasattr(model, "_orig_mod")):
                self._count_tokens(model, loop, 1 / (getattr(model, "_tp_size", None) or 1))

    def _count_tokens(self, model: Any, loop: Loop, share: float) -> None:
        self._hook = model.register_forward_pre_hook(_TokenCounter(loop, share), with_kwargs=True)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if self._loop:
            self._loop.mark("data_wait")

    def on_step_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if self._loop:
            self._loop.waited_for_data()
            self._loop.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if not (loop := self._loop):
            return
        if loop.tokens is None and state.num_input_tokens_seen > self._tokens_seen:
            loop.tokens = (state.num_input_tokens_seen - self._tokens_seen) / args.world_size
        self._tokens_seen = state.num_input_tokens_seen
        loop.end_step(state.global_step)
        loop.mark(_next_phase(control))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if self._loop:
            self._loop.mark(_next_phase(control))

    def on_log(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        logs = named.get("logs") or {}
        # An evaluation logs too, before it is over.
        if self._loop and "loss" in logs:
            self._loop.run.loss(logs["loss"])
            self._loop.mark(_next_phase(control))

    def on_evaluate(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if self._loop:
            self._loop.finished("eval", state.global_step)
            self._loop.mark(_next_phase(control))

    def on_save(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        if self._loop:
            self._loop.finished("checkpoint", state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if self._hook:
            self._hook.remove()
        if self._loop:
            self._loop.run._end(error)
        self._loop = self._hook = None


class _TokenCounter:
    def __init__(self, loop: Loop | None = None, share: float = 1) -> None:
        self._loop, self._share = loop, share

    def __call__(self, model: Any, inputs: Any, named: Any) -> None:
        if self._loop and self._loop.is_in_step and model.training:
            self._loop.see_batch(named if "input_ids" in named else inputs, self._share)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, pickled or deep, counts nothing."""
        return _TokenCounter, ()


def _next_phase(control: Any) -> str:
    return "eval" if control.should_evaluate else "checkpoint" if control.should_save else ""
