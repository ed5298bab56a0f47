"""The computations on ciphertexts: matrix products, polynomials and bootstrapping."""
