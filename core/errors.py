"""Errors that are the user's to fix. The command line prints them without a traceback."""


class FlopledgerError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class InputError(FlopledgerError):
    """A file or record cannot be read."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason if line is None else f"line {line}: {reason}")


class ModelError(FlopledgerError):
    """A model's FLOPs cannot be counted."""


class ArchitectureError(ModelError):
    """The model is fully described, but is not of a kind whose FLOPs are counted."""


class StoreError(FlopledgerError):
    """The store cannot be opened, or refused a query."""


class DiskFullError(StoreError):
    """The store's disk has no room for a write."""
