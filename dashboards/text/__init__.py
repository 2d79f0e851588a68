"""Plain text: the report, the answers of the other commands, and the ticket."""
