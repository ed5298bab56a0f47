"""The side that holds the secret key."""
