"""Polynomials that stand in for other functions, and their evaluation on ciphertexts."""
