"""The pass that chooses the ring's primes and the scale."""
