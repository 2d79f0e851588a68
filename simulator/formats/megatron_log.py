"""Write a training log as Megatron-LM does."""

from datetime import UTC, datetime
from pathlib import Path

from flopledger.simulator import models

LLAMA_8B = models.LLAMA_8B.megatron_arguments | {"log_interval": 1}


def stamp(time_s: float, layout: str = "%Y-%m-%d %H:%M:%S.%f") -> str:
    return datetime.fromtimestamp(time_s, UTC).strftime(layout)


class MegatronLog:
    def __init__(self, batch: int, last_step: int) -> None:
        self.lines: list[str] = []
        self._batch = batch
        self._last_step = last_step

    def launch(self, time_s: float, gpus: int, **arguments: object) -> None:
        self.lines.append(f"using world size: {gpus}, data-parallel size: {gpus}")
        stated = LLAMA_8B | {"global_batch_size": self._batch, "world_size": gpus} | arguments
        self.lines += [
            f"  {name} {'.' * (48 - len(name))} {v}" for name, v in sorted(stated.items())
        ]
        self.mark("after megatron is initialized", time_s)

    def mark(self, label: str, time_s: float) -> None:
        self.lines.append(f"[{label}] datetime: {stamp(time_s)} ")

    def load(self, step: int, end_s: float, seconds: float) -> None:
        self.lines.append(f"  successfully loaded checkpoint from /ckpt at iteration {step}")
        self.timer("load-checkpoint", seconds)
        self.mark("after model, optimizer, and learning rate scheduler are built", end_s)

    def step(self, step: int, end_s: float | None, seconds: float, loss: float = 2.5) -> None:
        """Old versions print no time, which `end_s` of None stands for."""
        when = "" if end_s is None else f" [{stamp(end_s)}]"
        self.lines.append(
            f"{when} iteration {step:8}/{self._last_step:8} |"
            f" consumed samples: {step * self._batch:12} |"
            f" elapsed time per iteration (ms): {seconds * 1e3:.1f} |"
            f" global batch size: {self._batch:5} | lm loss: {loss:.6E} |"
        )

    def save(self, step: int, seconds: float) -> None:
        self.lines.append(f"saving checkpoint at iteration {step:7} to /ckpt in torch_dist format")
        self.lines.append(f"  successfully saved checkpoint from iteration {step:7} to /ckpt")
        self.timer("save-checkpoint", seconds)

    def timer(self, name: str, seconds: float) -> None:
        self.lines.append(f"    {name} {'.' * 32}: ({seconds * 1e3:.2f}, {seconds * 1e3:.2f})")

    def write(self, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(self.lines) + "\n")
        return path
