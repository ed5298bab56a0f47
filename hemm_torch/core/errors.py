"""The errors that users see."""


class HemmError(Exception):
    """The error for anything that hemm_torch refuses to do. Its message names the place, the cause and the remedy."""


class UnsupportedError(HemmError):
    """An operator, or an argument of one, that cannot run on encrypted data."""
