"""Seeded jobs with one kind of fault or none, in layouts that people run."""

from dataclasses import replace

from flopledger.simulator.arrays import generator
from flopledger.simulator.faults import Fault
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.recording import Recording

# `data` is whatever the number of ranks leaves.
LAYOUTS = {
    "dp": Layout(),
    "ddp": Layout(sharding="ddp", microbatches=1, blocks=6),
    "fsdp": Layout(sharding="fsdp", microbatches=1, blocks=4),
    "tp": Layout(tensor=8, microbatches=2),
    "tp_fsdp": Layout(tensor=4, sharding="fsdp", microbatches=1, blocks=3),
    "pp": Layout(pipeline=4, microbatches=6, blocks=1, tied_embeddings=True),
    "tp_pp": Layout(tensor=4, pipeline=4, microbatches=8, blocks=1),
    "tp_sp_pp": Layout(tensor=8, pipeline=2, blocks=1, sequence_parallel=True),
    "tp_cp_pp": Layout(tensor=2, context=2, pipeline=2, microbatches=3, blocks=1),
    "ep": Layout(expert=4, microbatches=1, blocks=1),
    "ep_pp": Layout(expert=4, pipeline=2, microbatches=2, blocks=1),
}
_NEEDS = {
    "stage_imbalance": ("pipeline",),
    "expert_imbalance": ("expert",),
    "placement": ("tensor", "expert"),
}


def sized(layout: Layout, ranks: int) -> Layout:
    if ranks % layout.replica_ranks:
        raise ValueError(f"the layout needs a multiple of {layout.replica_ranks} GPUs, not {ranks}")
    return replace(layout, data=ranks // layout.replica_ranks)


def named_layout(name: str, ranks: int) -> Layout:
    return sized(LAYOUTS[name], ranks)


def layouts_for(kind: str | None) -> list[str]:
    """Those in which the fault can occur."""
    needs = _NEEDS.get(kind or "", ("data",))
    return [name for name, one in LAYOUTS.items() if any(getattr(one, n) > 1 for n in needs)]


def scenario(
    seed: int,
    ranks: int,
    kind: str | None = None,
    size: float | None = None,
    late: bool = False,
    *,
    layout: str | None = None,
    steps: int = 24,
) -> Job:
    """The seed draws the layout, the length of a step, the noise and the rank at fault.

    A `late` fault begins half way.
    """
    first_step = steps if kind == "hang" else steps // 2 + 1 if late else 1
    chance = generator(seed, "scenario")
    drawn = str(chance.choice(layouts_for(kind)))
    return Job(
        named_layout(layout or drawn, ranks),
        steps,
        (Fault(kind, size, step=first_step),) if kind else (),
        seed,
        step_s=float(chance.uniform(2, 12)),
        job_id=1000 + seed,
    )


def poor_traces(seed: int) -> Recording:
    """Plain Inspector records alone, a tenth of them lost, from clocks 100 ms apart."""
    return Recording(("inspector",), lost_share=0.1, skew_s=0.1, seed=seed)
