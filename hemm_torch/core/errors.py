"""The errors that users see."""


class HemmError(Exception):
    """A refusal. Its message names the place, the cause and the remedy."""


class UnsupportedError(HemmError):
    """An operator, or an argument of one, that cannot run on encrypted data."""
