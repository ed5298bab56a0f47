"""The additive schemes: a ciphertext for each whole number, and only sums and whole multiples of them."""
