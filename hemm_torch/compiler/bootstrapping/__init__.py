"""Plans with bootstraps: where they go, the level of every step, and the parameters."""
