"""The commands under `flopledger alerts`, a module for each."""
