"""CKKS, BFV and BGV on OpenFHE, which is imported on first use."""
