"""The passes that replace what a scheme cannot compute by what it can."""
