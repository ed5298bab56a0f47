"""A converted model: how it is called, what its client needs, and the plan that users read."""
