"""The targets for products of encrypted matrices: `python -m experiments.matmul_benchmark`."""
