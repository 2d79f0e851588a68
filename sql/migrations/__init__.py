"""Numbered SQL files, applied in order. The highest number is the store's format version."""
