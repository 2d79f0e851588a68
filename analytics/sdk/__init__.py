"""What `flopledger-sdk` reports: exact attempts, the ranks' own timings, and their stalls."""
