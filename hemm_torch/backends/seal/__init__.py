"""CKKS and BFV on Microsoft SEAL, through TenSEAL, and its keys on the native kernels."""
