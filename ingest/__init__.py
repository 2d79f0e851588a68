"""Bytes in, facts in the store."""
