"""The library's errors and warnings, as a terminal shows them."""

import re
from dataclasses import fields

from hemm_torch.compiler.options import Options

_KEYWORDS = [*(option.name for option in fields(Options)), "calibration", "insecure", "overwrite"]
_KEYWORD = re.compile(rf"(?<!\S)({'|'.join(_KEYWORDS)})=(True\b|False\b|None\b|'\w+'|(?=[\s\d.,-]))")


def one_line(message: str) -> str:
    """A path or a name from a file may hold control characters, which a terminal would obey."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in " ".join(message.split()))


def with_flags(message: str) -> str:
    """Remedies name keyword arguments, such as `insecure=True`, that are flags here."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2].strip("'")
        if value in ("True", "False"):
            return f"--{'no-' * (value == 'False')}{name}"
        is_number = re.match(r"-?\.?\d", message[match.end() :]) and not value
        return f"--{name} {value.lower()}" if value or is_number else f"--{name}"

    return _KEYWORD.sub(flag, re.sub(r"\bhemm\.convert\(\.\.\., (\S+)\)", r"hemm-torch convert \1", message))
