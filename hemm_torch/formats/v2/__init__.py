"""The models of format 2, which hold their programs with every schedule resolved."""
