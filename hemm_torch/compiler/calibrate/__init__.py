"""The passes that find the range of every value."""
