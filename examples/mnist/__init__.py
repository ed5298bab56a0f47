"""Classify encrypted handwritten digits: `python -m examples.mnist`."""
