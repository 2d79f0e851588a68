"""What the hours cost: dated prices and contracts."""
