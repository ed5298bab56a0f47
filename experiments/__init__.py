"""Benchmarks of the library beside its peers and the papers."""
