"""Algorithms that run as plain GEMMs on the residues: `residues` on slots, and the others on coefficient formats."""
