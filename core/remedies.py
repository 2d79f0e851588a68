"""A machine in the names that its reader acts on, and the commands that take it out of use."""

import shlex
from collections.abc import Sequence
from typing import TypeGuard

from flopledger.core.control_characters import CONTROL
from flopledger.core.hosts import short_host
from flopledger.core.places import Place

_MAX_NAMED = 8
_HOW_TO_MAP = "import `scontrol show nodes`, `kubectl get pods,nodes -A -o json` or an inventory"


def describe(place: Place) -> str:
    """`gpu-7`, or `gpu-7 (pod ml/llama-worker-3, rack r12)`."""
    if place.gap:
        return _shown(f"the pod {place.pod}")
    details = []
    if place.slurm_node and short_host(place.slurm_node) != short_host(place.host):
        details.append(f"Slurm node {place.slurm_node}")
    elif place.pod:
        details.append(f"pod {place.pod}")
    elif short_host(place.name) != short_host(place.host):
        details.append(f"host name {place.name}")
    if place.rack:
        details.append(f"rack {place.rack}")
    return _shown(f"{place.host} ({', '.join(details)})" if details else place.host)


def drain_commands(places: Sequence[Place], reason: str) -> list[str]:
    """For the cluster's owner. Slurm comes first: cordoning a node leaves its Slurm pod at work."""
    slurm = _slurm_nodes(places)
    kubernetes = sorted(
        {p.kubernetes_node for p in places if _is_quotable(p.kubernetes_node) and not p.slurm_node}
    )
    commands = []
    if slurm:
        reason = " ".join(f"flopledger: {_shown(reason)}".split())
        update = ("update", f"NodeName={slurm}", "State=DRAIN", f"Reason={reason}")
        commands.append(shlex.join(("scontrol", *update)))
    if kubernetes:
        # No node's name begins with a dash, and none may pass for an option.
        guard = ["--"] if any(name.startswith("-") for name in kubernetes) else []
        commands.append(shlex.join(("kubectl", "cordon", *guard, *kubernetes)))
    return commands


def exclude_command(places: Sequence[Place]) -> str | None:
    """For a Slurm job's owner, who needs no privilege for it."""
    slurm = _slurm_nodes(places)
    return shlex.join(("sbatch", f"--exclude={slurm}")) if slurm else None


def take_out(places: Sequence[Place], reason: str) -> str:
    """Whole sentences that say how to stop using these machines, or why no command is given."""
    it = "it" if len({place.host for place in places}) == 1 else "them"
    sentences = []
    if exclude := exclude_command(places):
        sentences.append(f"Restart without {it}: `{exclude}`.")
    if drains := drain_commands(places, reason):
        sentences.append(f"Take {it} out of service: {' and '.join(f'`{c}`' for c in drains)}.")
    unmapped = [
        p for p in places if not (_is_slurm_name(p.slurm_node) or _is_quotable(p.kubernetes_node))
    ]
    if pods := [place for place in unmapped if place.gap]:
        sentences.append(
            f"There is no drain command for the pod {_listed(pods)}, because {pods[0].gap}: "
            "import `kubectl get pods -A -o json`, or run the agent."
        )
    unmapped = [place for place in unmapped if not place.gap]
    if nodes := [p for p in unmapped if p.is_scheduled and _is_slurm_name(p.host)]:
        option = "--exclude=" + ",".join(sorted({place.host for place in nodes}))
        sentences.append(
            f"Restart without {_listed(nodes)}; under Slurm, `sbatch {shlex.quote(option)}`. "
            "No input names the scheduler, so there is no drain command."
        )
    if unknown := [
        place for place in unmapped if not (place.is_scheduled and _is_slurm_name(place.host))
    ]:
        sentences.append(
            f"No input says which scheduler's node {_listed(unknown)} is, so there is no drain "
            f"command: {_HOW_TO_MAP}."
        )
    return " ".join(sentences)


def _is_slurm_name(name: str | None) -> bool:
    """Slurm would read `ALL`, a list or a range as other nodes than this one."""
    return _is_quotable(name) and name.upper() != "ALL" and {*",[]/ "}.isdisjoint(name)


def _is_quotable(name: str | None) -> TypeGuard[str]:
    """A command stands between backticks, and must be run as it is shown."""
    return bool(name) and _shown(str(name)) == name


def _shown(text: str) -> str:
    """A name must not be able to pass for a command."""
    return CONTROL.sub(" ", text).replace("`", "'")


def _slurm_nodes(places: Sequence[Place]) -> str:
    return ",".join(
        sorted({p.slurm_node for p in places if p.slurm_node and _is_slurm_name(p.slurm_node)})
    )


def _listed(places: Sequence[Place]) -> str:
    names = sorted({place.host for place in places})
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return _shown(", ".join(names[:_MAX_NAMED])) + more
