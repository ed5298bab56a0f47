"""Bootstrapping: gives a ciphertext that has spent its levels new ones."""
