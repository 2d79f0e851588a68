"""One colour and one definition for each thing, wherever it is shown."""

from collections.abc import Container

from flopledger.core.results import Entry

# Okabe and Ito's colours, and mid-tones between them, which hold on white and on black.
GREEN, SKY, BLUE, ORANGE = "#009E73", "#56B4E9", "#0072B2", "#E69F00"
RED, PINK, GREY = "#D55E00", "#CC79A7", "#8F959E"
SERIES = (BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY)

ENTRY_COLOURS: dict[str, str] = {
    Entry.PRODUCTIVE: GREEN,
    Entry.STARTUP: SKY,
    Entry.RESTORE: BLUE,
    Entry.CHECKPOINT: "#7B68D9",
    Entry.EVAL: "#8FD3C7",
    Entry.DATA_WAIT: "#DDCC55",
    Entry.STRAGGLER: ORANGE,
    Entry.STALL: RED,
    Entry.LOST_WORK: PINK,
    Entry.TEARDOWN: "#5B7385",
    Entry.IDLE: "#8C6239",
    Entry.UNKNOWN: "#B4B8BF",
}
PARTY_COLOURS = {"provider": "#AA3377", "platform": "#4477AA", "user": "#CCBB44", "unknown": GREY}

DEFINITIONS: dict[str, str] = {
    Entry.PRODUCTIVE: "On steps whose progress was kept.",
    Entry.STARTUP: "From allocation to the first step, and the excess of warm-up steps.",
    Entry.RESTORE: "Blocked on loading a checkpoint.",
    Entry.CHECKPOINT: "Blocked on saving a checkpoint.",
    Entry.EVAL: "Blocked on evaluation.",
    Entry.DATA_WAIT: "Blocked on input.",
    Entry.STRAGGLER: "Waiting on a slow rank or link.",
    Entry.STALL: "Making no progress: a hang, or a failed attempt's time after its last step.",
    Entry.LOST_WORK: "On steps that were later redone, never saved, or after the loss became NaN.",
    Entry.TEARDOWN: "After the last step of an attempt that ended in good order.",
    Entry.IDLE: "Holding GPUs that telemetry shows unused.",
    Entry.UNKNOWN: "With no evidence of what the GPUs did.",
    "Goodput": "Productive GPU-hours over allocated GPU-hours, leaving out those with no evidence.",
    "Coverage": "The share of allocated GPU-hours for which there is evidence.",
    "MFU": "Model FLOPs of the steps run, over the GPUs' dense peak in the time of those steps.",
    "GPU-hours": "Hours for which jobs held GPUs, summed over the GPUs.",
    "Lost GPU-hours": "Allocated GPU-hours that were neither productive nor without evidence.",
    "Cost": "Allocated GPU-hours, each at the price of its time.",
    "Money lost": "The cost of the hours that were neither productive nor without evidence.",
    "Useful GPU-hour": "The cost of all hours with evidence, over the productive ones.",
    "Tokens/s": "Over all GPUs, without warm-up and hangs.",
    "Finish": "The steps left, at the recent step time and the recent goodput.",
    "Energy": "Drawn by the GPUs alone, for jobs whose power was sampled.",
    "Slowdown": "Step time over the step time without this cause.",
    "Own work": "The rank's time between collectives, against ranks with the same role.",
    "Waiting": "The share of the time that the rank waited for others.",
    "Noticed after": "From the last progress to the end of the attempt.",
    "Restart cost": "This attempt's stall and lost work, and the next one's start-up and restore.",
    "MTBF": "Mean time between failures of one node. Divide it by the nodes of a job.",
    "By Slurm": "GPUs times Elapsed, straight from Slurm's records.",
    "Other jobs": "GPU-hours of jobs that only logs, events or Kubernetes tell of.",
    "Priced": "The share of the GPU-hours that has a price. The rest is in no cost.",
    "Definitions": "The version of the definitions. Compare figures only within one version.",
    "Confidence": "A grade of the evidence, not a probability.",
}


def entry_colours(used: Container[str]) -> dict[str, str]:
    """In the ledger's order."""
    return {entry: colour for entry, colour in ENTRY_COLOURS.items() if entry in used}
