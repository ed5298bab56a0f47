"""What every other package builds on: parameters, the security table, noise, operation counts and errors."""
