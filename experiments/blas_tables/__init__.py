"""The tables of the paper on reducing encrypted products to BLAS, and our targets for them."""
