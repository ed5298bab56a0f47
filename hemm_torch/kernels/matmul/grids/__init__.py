"""Arrays of slot vectors. An algorithm that is written on them runs on ciphertexts, on plain values, or counts."""
