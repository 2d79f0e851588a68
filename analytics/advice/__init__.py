"""Findings that blame no rank: what the job's owner can change, with its price."""
