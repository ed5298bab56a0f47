"""The HTTP server against its targets."""
