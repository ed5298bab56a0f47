"""The passes that give each value a unit and a level, and place the bootstraps."""
