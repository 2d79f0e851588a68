"""Exact steps, phases and collectives from a trainer, for flopledger."""

from flopledger_sdk._run import Run

__all__ = ["Run"]
