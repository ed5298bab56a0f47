"""Runs a program of the cipher IR, on ciphertexts or on plain numbers."""
