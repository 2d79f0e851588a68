"""Pieces that several formats share."""
