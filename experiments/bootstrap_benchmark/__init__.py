"""One bootstrap beside OpenFHE."""
