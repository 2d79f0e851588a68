"""Rules, incidents, the outbox and the receivers."""
