"""The parts that the schema is written in. A codec turns a value into JSON, and checks JSON as it turns it back."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hemm_torch.core import HemmError
from hemm_torch.core.decided import decided, with_decisions
from hemm_torch.formats.container import Malformed, require
from hemm_torch.formats.document import Reader, Writer

_REQUIRED = object()

RECORDS: dict[type, list[str]] = {}
"""Each class in the schema, with its fields that are not. A test sees to it that the schema keeps up."""


class Codec(NamedTuple):
    write: Callable[[Any, Writer], Any]
    read: Callable[[Any, Reader], Any]
    default: Any = _REQUIRED
    kind: type | None = None
    """The class of a record."""

    def or_else(self, default: Any) -> Codec:
        """A field that is left out when it has this value. A field that a release adds needs one."""
        return self._replace(default=default)

    def checked(self, check: Callable[[Any], object]) -> Codec:
        """`check` raises for a value that is read."""

        def read(data: Any, reader: Reader) -> Any:
            check(value := self.read(data, reader))
            return value

        return self._replace(read=read)

    def through(self, outward: Callable[[Any], Any], inward: Callable[[Any], Any]) -> Codec:
        """Returns the codec of a value that is stored as another."""
        return Codec(
            lambda value, writer: self.write(outward(value), writer),
            lambda data, reader: inward(self.read(data, reader)),
        )


def _exactly(kind: type, what: str) -> Codec:
    def read(data: Any, _: Reader) -> Any:
        require(type(data) is kind, f"it is not {what}")
        return data

    return Codec(lambda value, _: kind(value), read)


def whole(least: int, most: int = 2**62) -> Codec:
    def read(data: Any, _: Reader) -> Any:
        require(type(data) is int and least <= data <= most, f"it is not a whole number from {least} to {most}")
        return data

    return Codec(lambda value, _: operator.index(value), read)


def _read_real(data: Any, _: Reader) -> float:
    require(type(data) in (int, float) or data in ("inf", "-inf", "nan"), "it is not a number")
    return float(data)


AS_IT_IS = Codec(lambda data, _: data, lambda data, _: data)
"""JSON that the caller takes care of, as it needs other fields first."""
BOOL, TEXT = _exactly(bool, "true or false"), _exactly(str, "text")
COUNT, SIZE = whole(0), whole(1, 2**40)
REAL = Codec(lambda value, _: float(value) if math.isfinite(value) else str(float(value)), _read_real)
FINITE = REAL.checked(lambda value: require(math.isfinite(value), "it is not finite"))
POSITIVE = REAL.checked(lambda value: require(0 < value < math.inf, "it is not a positive number"))


def optional(codec: Codec) -> Codec:
    return Codec(
        lambda value, writer: None if value is None else codec.write(value, writer),
        lambda data, reader: None if data is None else codec.read(data, reader),
        default=None,
    )


def in_format(version: int, codec: Codec) -> Codec:
    """A value that older formats lack. A file that holds it says so, and older releases then ask for an upgrade."""

    def write(value: Any, writer: Writer) -> Any:
        writer.version = max(writer.version, version)
        return codec.write(value, writer)

    return Codec(write, codec.read)


def named(values: Mapping[str, Any]) -> Codec:
    """One of a fixed set of values, by its name."""
    names = {value: name for name, value in values.items()}

    def write(value: Any, _: Writer) -> str:
        if value not in names:
            raise HemmError(f"A file has no name for {value!r}. Use one of {list(values)}.")
        return names[value]

    def read(data: Any, _: Reader) -> Any:
        require(type(data) is str and data in values, f"{str(data)[:40]!r} is not a known name")
        return values[data]

    return Codec(write, read)


def many(codec: Codec, build: Callable[[Any], Any] = tuple, least: int = 0, most: int = 2**31) -> Codec:
    def read(data: Any, reader: Reader) -> Any:
        require(type(data) is list and least <= len(data) <= most, "it is not a list of a fitting length")
        return build([codec.read(item, reader) for item in data])

    return Codec(lambda values, writer: [codec.write(value, writer) for value in values], read)


def row(*codecs: Codec, build: Callable[..., Any] = lambda *values: values) -> Codec:
    """Returns the codec of a list of fixed length."""

    def read(data: Any, reader: Reader) -> Any:
        require(type(data) is list and len(data) == len(codecs), f"it is not a list of {len(codecs)}")
        return build(*(codec.read(item, reader) for codec, item in zip(codecs, data, strict=True)))

    return Codec(lambda values, writer: [x.write(value, writer) for x, value in zip(codecs, values, strict=True)], read)


def mapping(key: Codec, value: Codec) -> Codec:
    """A list of pairs, which keeps their order and lets a key be a number."""

    def build(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        require(len(result := dict(pairs)) == len(pairs), "a key comes twice")
        return result

    return many(row(key, value), build).through(lambda values: values.items(), lambda values: values)


def fields(**codecs: Codec) -> Codec:
    """An object, as a dict with these keys. They are written and read in this order."""

    def write(values: Mapping[str, Any], writer: Writer) -> dict[str, Any]:
        return {name: x.write(values[name], writer) for name, x in codecs.items() if not _is(values[name], x.default)}

    def read(data: Any, reader: Reader) -> dict[str, Any]:
        require(type(data) is dict, "it is not an object")
        if unknown := data.keys() - codecs.keys():
            raise Malformed(f"it has the unknown field {min(unknown)[:40]!r}")
        values = {}
        for name, codec in codecs.items():
            try:
                require(name in data or codec.default is not _REQUIRED, "it is missing")
                values[name] = codec.read(data[name], reader) if name in data else codec.default
            except Malformed as error:
                error.place.append(name)
                raise
        return values

    return Codec(write, read)


def record(kind: type, unsaved: Mapping[str, Any] | None = None, /, **codecs: Codec) -> Codec:
    """An object for a class with these fields and `decided` properties. On reading, `unsaved` gives the rest."""
    body, unsaved = fields(**codecs), unsaved or {}
    own = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    unlisted = [field for field in own if field.init and field.name not in (*codecs, *unsaved)]
    RECORDS[kind] = [field.name for field in unlisted]

    def write(value: Any, writer: Writer) -> Any:
        # To save less than there is would give a model that computes something else.
        if type(value) is not kind:
            raise _unknown(type(value).__name__)
        for field in unlisted:
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            if not _is(getattr(value, field.name), default):
                raise _unknown(f"{kind.__name__}.{field.name}")
        return body.write({name: getattr(value, name) for name in codecs}, writer)

    def read(data: Any, reader: Reader) -> Any:
        values = body.read(data, reader)
        decisions = {name: values.pop(name) for name in codecs if isinstance(getattr(kind, name, None), decided)}
        return with_decisions(kind(**values, **unsaved), **decisions) if decisions else kind(**values, **unsaved)

    return Codec(write, read, kind=kind)


def shared(codec: Codec) -> Codec:
    """An object that a document holds once. Each later use is its number among those of this codec."""

    def write(value: Any, writer: Writer) -> Any:
        if id(value) in (known := writer.shared[write]):
            return known[id(value)][0]
        data = codec.write(value, writer)
        known[id(value)] = len(known), value
        return data

    def read(data: Any, reader: Reader) -> Any:
        known = reader.shared[write]
        if type(data) is int:
            require(0 <= data < len(known), "it refers to an object that is not there")
            return known[data]
        known.append(value := codec.read(data, reader))
        return value

    return Codec(write, read)


def one_of(records: Mapping[str, Codec]) -> Codec:
    """Any of these records, with its name in the field `type`."""
    names = {codec.kind: name for name, codec in records.items()}

    def write(value: Any, writer: Writer) -> Any:
        if (name := names.get(type(value))) is None:
            raise _unknown(type(value).__name__)
        return {"type": name, **records[name].write(value, writer)}

    def read(data: Any, reader: Reader) -> Any:
        require(type(data) is dict and type(data.get("type")) is str, "it is not an object with a type")
        require(data["type"] in records, f"it has the unknown type {data['type'][:40]!r}")
        return records[data["type"]].read({name: x for name, x in data.items() if name != "type"}, reader)

    return Codec(write, read)


def _is(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and bool(value == default))


def _unknown(what: str) -> HemmError:
    return HemmError(f"The file format has no place for {what}. Use pickle to pass it to a process that you trust.")
