"""Which rank, if any, holds the others up."""
