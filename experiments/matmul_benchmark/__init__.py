"""The targets for products of encrypted matrices."""
