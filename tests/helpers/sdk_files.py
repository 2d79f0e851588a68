"""What the SDK wrote, as the product's parser reads it, and batches to train on."""

import time

import numpy as np

from flopledger.core.sdk import SDK_RANKS, SDK_STEPS
from flopledger.ingest.formats.sdk import Records


def lines(folder):
    return [line for file in folder.glob("*/*.jsonl") for line in file.read_text().splitlines()]


def facts(folder):
    """The last status, and the rows."""
    records = Records()
    for line in lines(folder):
        records.add(line)
    frames = records.frames()
    status = frames[SDK_RANKS].sort("serial").row(-1, named=True)
    return status, frames.get(SDK_STEPS, SDK_STEPS.empty())


def slowly(count, seconds):
    for _ in range(count):
        time.sleep(seconds)
        yield np.zeros((2, 128), np.int64)
