"""The planner, which runs the last four passes in many ways and keeps the cheapest result."""
