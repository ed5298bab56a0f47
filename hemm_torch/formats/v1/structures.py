"""Writes and reads nested tuples, lists and dicts, whose leaves are scalars or have a codec of their own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hemm_torch.core import HemmError
from hemm_torch.formats.codec import REAL, Codec
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader, Writer

_DEEPEST = 32


def structure(leaves: Mapping[str, tuple[type, Codec]]) -> Codec:
    """Returns a codec for nested structures. `leaves` maps the name of each further kind of leaf to its type and codec.

    In JSON a scalar or a list stands for itself, and all else is an object whose one field names what it is. Subclasses
    are not kept, since the reader may not have them: a named tuple comes back as a tuple.
    """

    def write(value: Any, writer: Writer, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise HemmError(f"The structure is nested more than {_DEEPEST} deep, or holds itself. Flatten it.")
        value = value.item() if isinstance(value, np.bool_ | np.integer | np.floating) else value
        if isinstance(value, float):
            return {"float": text} if isinstance(text := REAL.write(value, writer), str) else value
        if isinstance(value, bool | int | str | None):
            return value
        for name, (kind, codec) in leaves.items():
            if isinstance(value, kind):
                return {name: codec.write(value, writer)}
        if isinstance(value, Mapping):
            return {"dict": [[KEY.write(key, writer), write(x, writer, depth + 1)] for key, x in value.items()]}
        if isinstance(value, tuple | list):
            items = [write(item, writer, depth + 1) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        raise HemmError(
            f"A {type(value).__name__} cannot be saved. Give a model, a spec, public keys, or tensors, which may be "
            "in tuples, lists and dicts with numbers and text."
        )

    def read(data: Any, reader: Reader, depth: int = 0) -> Any:
        require(depth <= _DEEPEST, "a structure is nested too deep")
        if type(data) is list:
            return [read(item, reader, depth + 1) for item in data]
        if type(data) is not dict:
            return data
        require(len(data) == 1, "a part of a structure has more than a name")
        ((name, body),) = data.items()
        if name == "float":
            return REAL.read(body, reader)
        if name in leaves:
            return leaves[name][1].read(body, reader)
        require(name in ("tuple", "dict") and type(body) is list, f"a structure has the unknown part {name[:40]!r}")
        if name == "tuple":
            return tuple(read(body, reader, depth))
        require(all(type(pair) is list and len(pair) == 2 for pair in body), "a dict is not a list of pairs")
        return {KEY.read(key, reader): read(item, reader, depth + 1) for key, item in body}

    return Codec(write, read)


def _write_key(key: Any, _: Writer) -> Any:
    if not isinstance(key, int | str):
        raise HemmError(f"A dict with the key {key!r} cannot be saved. Use text or whole numbers as keys.")
    return key


def _read_key(data: Any, _: Reader) -> Any:
    require(isinstance(data, int | str), "a key is neither text nor a whole number")
    return data


KEY = Codec(_write_key, _read_key)
SCALARS = structure({})
