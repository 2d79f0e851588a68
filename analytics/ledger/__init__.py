"""Where each GPU-second of an attempt went, why it ended, and who answers for it."""
