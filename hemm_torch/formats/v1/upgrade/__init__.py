"""Reads the models of format 1, and upgrades them. These rules are frozen, since old keys depend on them."""
