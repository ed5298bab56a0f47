"""Benchmarks and trials. `python -m experiments` lists them."""
