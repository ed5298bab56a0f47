"""`convert`: swap, trace, calibrate, choose parameters and plan."""
