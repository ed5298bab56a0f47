"""The tables of the paper on Cussen's algorithm, and the targets of the additive schemes."""
