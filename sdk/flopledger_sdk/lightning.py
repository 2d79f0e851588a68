"""A callback for Lightning's `Trainer`, under either of its package names."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from flopledger_sdk._callbacks import Loop
from flopledger_sdk._run import Run
from flopledger_sdk._warnings import harmless

__all__ = ["FlopledgerCallback"]

# The two packages' classes are not each other's, so the one in use is preferred.
_is_old_name = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not find_spec("lightning")
)
_Callback: Any = importlib.import_module(
    "pytorch_lightning" if _is_old_name else "lightning.pytorch"
).Callback


class FlopledgerCallback(_Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[FlopledgerCallback("llama-8b", model=config)])`.

    The keywords are those of `Run`. The precision and the tokens are taken from the trainer.
    """

    def __init__(self, name: str, **run_keywords: Any) -> None:
        self._name, self._keywords = name, run_keywords
        self._loop: Loop | None = None
        self._step_before = 0
        self._share = 1.0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loop": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        owners: list[Any] = [pl_module, getattr(pl_module, "model", None)]
        config = next((owner.config for owner in owners if hasattr(owner, "config")), None)
        precision = str(trainer.precision)
        found = {"model": config, "precision": precision if "16" in precision else None}
        with harmless("follow the Trainer"):
            self._loop = Loop(Run(self._name, **{**found, **self._keywords}))
            # No hook follows a save, so the method itself is timed.
            trainer.save_checkpoint = _TimedSave(trainer, self)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if self._loop:
            self._loop.finished("restore", checkpoint.get("global_step"))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loop:
            sampling = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
            self._share = sampling.get("num_replicas", trainer.world_size) / trainer.world_size
            self._loop.mark()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *rest: Any) -> None:
        if not (loop := self._loop):
            return
        loop.waited_for_data()
        if not loop.is_in_step:
            self._step_before = trainer.global_step
            loop.begin_step()
        loop.see_batch(batch, self._share)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *rest: Any) -> None:
        if not (loop := self._loop):
            return
        # Batches whose gradients are only accumulated are no step yet.
        if trainer.global_step == self._step_before:
            loop.mark()
            return
        loop.end_step(trainer.global_step)
        loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if hasattr(loss, "detach"):
            # Lightning has divided it by the number of batches in a step.
            batches = trainer.accumulate_grad_batches if pl_module.automatic_optimization else 1
            loop.run.loss(loss if batches == 1 else loss.detach() * batches)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loop:
            self._loop.mark("eval")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop and trainer.sanity_checking:
            self._loop.mark()
        elif self._loop:
            self._loop.finished("eval", trainer.global_step)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(trainer, exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(trainer, None)

    def _close(self, trainer: Any, error: BaseException | None) -> None:
        if isinstance(vars(trainer).get("save_checkpoint"), _TimedSave):
            del trainer.save_checkpoint
        if self._loop:
            self._loop.run._end(error)
        self._loop = None


class _TimedSave:
    def __init__(self, trainer: Any, callback: FlopledgerCallback) -> None:
        self._trainer, self._callback = trainer, callback

    def __call__(self, *given: Any, **named: Any) -> None:
        trainer, loop = self._trainer, self._callback._loop
        if not loop:
            type(trainer).save_checkpoint(trainer, *given, **named)
            return
        with loop.run.checkpoint(trainer.global_step):
            type(trainer).save_checkpoint(trainer, *given, **named)
        loop.mark()
