"""Random small models on awkward inputs: every row must be right, or flagged."""
