"""Client and server apart."""
