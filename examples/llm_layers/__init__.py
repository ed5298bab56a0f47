"""Transformer layers on encrypted data: `python -m examples.llm_layers --help`."""
