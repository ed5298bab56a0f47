"""The errors that users see."""


class HemmError(Exception):
    """The error for anything that hemm_torch refuses to do. Its message names the place, the cause and the remedy."""


class UnsupportedError(HemmError):
    """An operator, or an argument of one, that cannot run on encrypted data."""


class InvalidIR(Exception):
    """A graph or a program breaks the rules of its IR, through a fault of the compiler or of a file."""
