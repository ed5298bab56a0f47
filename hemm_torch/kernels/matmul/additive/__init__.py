"""Algorithms for the additive schemes. Each compiles whole weights, once, into a circuit that either scheme runs."""
