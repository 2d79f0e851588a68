"""The health of nodes: faults, checks, lemon nodes and reliability."""
