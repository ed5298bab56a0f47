"""How a tensor lies in ciphertexts, and linear maps on slots."""
