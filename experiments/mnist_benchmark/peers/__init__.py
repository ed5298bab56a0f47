"""Runners for other libraries. They run in an environment of their own, without hemm_torch."""
