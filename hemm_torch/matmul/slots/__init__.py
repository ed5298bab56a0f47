"""Algorithms that rotate slots."""
