"""Figures, written for people."""


def duration(seconds: float) -> str:
    if seconds >= 99.5:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def size(nbytes: int | None) -> str:
    if nbytes is None:
        return "n/a"
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 0.9995e9 else f"{nbytes / 1e6:.3g} MB"


def precision(bits: int | None) -> str:
    return "exact" if bits is None else f"{bits} bits"
