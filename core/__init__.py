"""The shared vocabulary: frame schemas, identities and catalogues. No I/O."""
