"""`flopledger serve`: the receiver, the analysis loop and their ports."""
