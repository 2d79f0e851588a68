"""Numbered SQL files that make the tables. The highest number is the store's format version.

A released file is never edited. `docs/compatibility.md` says how to change the store.
"""
