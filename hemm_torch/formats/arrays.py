"""Arrays and plain tensors, whose bytes lie in blocks."""

import math
import zlib
from typing import Any

import numpy as np
import torch

from hemm_torch.core import Floats, HemmError, Indices
from hemm_torch.formats.codec import BOOL, COUNT, Codec, fields, many, named, optional, whole
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader, Writer

DTYPE = named(
    {
        "bool": torch.bool,
        "uint8": torch.uint8,
        "int8": torch.int8,
        "int16": torch.int16,
        "int32": torch.int32,
        "int64": torch.int64,
        "float16": torch.float16,
        "bfloat16": torch.bfloat16,
        "float32": torch.float32,
        "float64": torch.float64,
        "complex64": torch.complex64,
        "complex128": torch.complex128,
    }
)
SHAPE = many(whole(0, 2**40), most=32)

_WIDTHS = (1, 2, 4, 8)
# Deflating takes longer than sending this many numbers.
_LEAST_DEFLATED = 256

_INDICES = fields(
    shape=SHAPE,
    strides=optional(many(optional(whole(-(2**40), 2**40)))),
    width=whole(1, 8),
    deflated=BOOL.or_else(False),
    block=optional(COUNT),
)
_FLOATS = fields(shape=SHAPE, block=optional(COUNT), deflated=BOOL.or_else(False))
_TENSOR = fields(dtype=DTYPE, shape=SHAPE, block=optional(COUNT))


def _write_indices(array: Indices, writer: Writer) -> Any:
    """Along most axes of a view the numbers rise evenly, and what is left often repeats its differences."""
    core, strides = np.asarray(array, np.int64), None
    if compact := core.size > 0 and writer.affords(core.nbytes):
        strides = []
        for axis in range(core.ndim):
            steps = np.diff(core, axis=axis)
            stride = int(steps.flat[0]) if steps.size else 0
            strides.append(stride if abs(stride) <= 2**40 and (steps == stride).all() else None)
            core = core if strides[-1] is None else core.take([0], axis)
    deflated = compact and core.size >= _LEAST_DEFLATED
    numbers = np.diff(core.ravel(), prepend=0) if deflated else core
    largest = max(int(numbers.max(initial=0)), ~int(numbers.min(initial=0)))
    width = next(width for width in _WIDTHS if largest < 2 ** (8 * width - 1))
    data = numbers.astype(f"<i{width}").tobytes()
    block = _block(zlib.compress(data, 1) if deflated else data, writer)
    parts = {"shape": array.shape, "strides": strides, "width": width, "deflated": deflated, "block": block}
    return _INDICES.write(parts, writer)


def _read_indices(data: Any, reader: Reader) -> Indices:
    shape, strides, width, deflated, block = _INDICES.read(data, reader).values()
    require(width in _WIDTHS and (strides is None or len(strides) == len(shape)), "an array is described wrongly")
    if deflated or strides is not None:
        require(all(shape), "an empty array is compacted")
        reader.spend(8 * math.prod(shape))
    strides = strides or [None] * len(shape)
    core_shape = [size if stride is None else 1 for size, stride in zip(shape, strides, strict=True)]
    numbers = np.frombuffer(_bytes(block, width * math.prod(core_shape), reader, deflated), f"<i{width}")
    array = (numbers.cumsum(dtype=np.int64) if deflated else numbers.astype(np.int64)).reshape(core_shape)
    for axis, (size, stride) in reversed(list(enumerate(zip(shape, strides, strict=True)))):
        if stride is not None and size > 1:
            array = array + (np.arange(size) * stride).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return array


def _write_floats(array: Floats, writer: Writer) -> Any:
    if not array.any() and writer.affords(8 * array.size):
        return _FLOATS.write({"shape": array.shape, "block": None, "deflated": False}, writer)
    # A bias repeats over pixels or tokens.
    data, deflated = array.astype("<f8", copy=False).tobytes(), writer.version > 1 and array.size >= _LEAST_DEFLATED
    deflated = deflated and writer.affords(len(data))
    block = _block(zlib.compress(data, 4) if deflated else data, writer)
    return _FLOATS.write({"shape": array.shape, "block": block, "deflated": deflated}, writer)


def _read_floats(data: Any, reader: Reader) -> Floats:
    shape, block, deflated = _FLOATS.read(data, reader).values()
    reader.spend(8 * math.prod(shape) * (block is None or deflated))
    if block is None:
        return np.zeros(shape)
    array = (
        np.frombuffer(_bytes(block, 8 * math.prod(shape), reader, deflated), "<f8").astype(np.float64).reshape(shape)
    )
    require(np.isfinite(array).all(), "a value is not finite")
    return array


def _write_tensor(tensor: torch.Tensor, writer: Writer) -> Any:
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise HemmError("A meta, nested or quantized tensor cannot be saved. Give an ordinary one.")
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach().to_dense())
    block = _block(dense.reshape(-1).view(torch.uint8).numpy().tobytes(), writer) if dense.numel() else None
    return _TENSOR.write({"dtype": tensor.dtype, "shape": tensor.shape, "block": block}, writer)


def _read_tensor(data: Any, reader: Reader) -> torch.Tensor:
    dtype, shape, block = _TENSOR.read(data, reader).values()
    octets = np.frombuffer(_bytes(block, dtype.itemsize * math.prod(shape), reader), np.uint8)
    require(dtype is not torch.bool or octets.max(initial=0) <= 1, "a boolean is neither 0 nor 1")
    if not octets.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(octets.copy()).view(dtype).reshape(shape)


def _block(data: bytes, writer: Writer) -> int | None:
    return writer.block(data) if data else None


def _bytes(block: int | None, size: int, reader: Reader, deflated: bool = False) -> bytes:
    data = b"" if block is None else reader.block(block)
    if deflated:
        try:
            data = zlib.decompressobj().decompress(data, size + 1)
        except zlib.error:
            data = b""
    require(len(data) == size, "an array's size does not match its shape")
    return data


def with_axes(codec: Codec, count: int) -> Codec:
    return codec.checked(lambda array: require(array.ndim == count, f"the array does not have {count} axes"))


INDICES = Codec(_write_indices, _read_indices)
FLOATS = Codec(_write_floats, _read_floats)
TENSOR = Codec(_write_tensor, _read_tensor)
INDEX_VECTOR, FLOAT_VECTOR = with_axes(INDICES, 1), with_axes(FLOATS, 1)
