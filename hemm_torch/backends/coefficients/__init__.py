"""Matrices in the coefficients of ciphertexts, on the native kernels: formats, keys, conversions and modular GEMM.

A row of a matrix is one polynomial, or several. Multiplying each row by the secret is a product with a Toeplitz
matrix T on the right, so a ciphertext is `b + a·T`, and a plaintext matrix on its left applies to `b` and `a` alone.
"""
