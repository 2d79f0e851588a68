"""What runs on a GPU node: configurations for the stock collector, and the trace trimmer."""
