"""The schema of format 1, which is frozen. Specs, keys and tensors are still written in it."""
