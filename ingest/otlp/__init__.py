"""Receive OTLP: requests to facts, and facts to the store in group commits."""
