"""How a model is called: which arguments are encrypted, which are plain, and which are fixed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from hemm_torch.core import HemmError

Key: TypeAlias = int | str


@dataclass(frozen=True)
class Plain:
    tensor: Any


def plain(tensor: Any) -> Plain:
    """Marks a tensor of an example as an input that each call gives unencrypted, such as a mask."""
    return Plain(tensor)


def is_plain(value: Any) -> bool:
    """A tuple of tensors, such as rotary positions' `(cos, sin)`, counts as their stack."""
    return all(isinstance(x, Plain) for x in (value if isinstance(value, tuple) and value else [value]))


def without_marks(value: Any) -> Any:
    return tree_map_only(Plain, lambda x: x.tensor, value)


def as_tensor(value: Any, what: str, *, plain: bool = False) -> torch.Tensor:
    """Turns a tensor, an array or lists into a dense tensor of finite reals on the CPU. `plain` admits -inf."""
    value = without_marks(value) if is_plain(value) else value
    try:
        tensor = (
            value.detach().cpu().to_dense() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
        )
    except (TypeError, ValueError, RuntimeError):
        raise HemmError(
            f"{what} is a {type(value).__name__} that is not numeric. Give a tensor or a NumPy array."
        ) from None
    if tensor.numel() == 0:
        raise HemmError(f"{what} is empty, with shape {tuple(tensor.shape)}. Give at least one value.")
    if tensor.is_complex():
        raise HemmError(f"{what} is complex. Give its real and imaginary parts, as torch.view_as_real does.")
    if tensor.is_floating_point() and not (finite := tensor.isfinite() | (tensor.isneginf() & plain)).all():
        raise HemmError(f"{what} holds {tensor[~finite][0].item()}, which is not finite. Replace nan and inf first.")
    if tensor.is_floating_point() and not plain and tensor.min() == torch.finfo(tensor.dtype).min:
        raise HemmError(
            f"{what} holds the lowest float, as a mask to add does, which cannot be encrypted. Give a boolean mask, or "
            "wrap this one in hemm.plain."
        )
    return tensor


def describe(key: Key) -> str:
    return f"Input {key!r}"


@dataclass(frozen=True)
class Signature:
    kind: Literal["tensor", "tuple", "dict"]
    keys: tuple[Key, ...]
    encrypted: tuple[Key, ...]
    plain: tuple[Key, ...]
    fixed: Mapping[Key, Any]

    @staticmethod
    def of(example: Any) -> tuple[Signature, dict[Key, torch.Tensor]]:
        """Returns the signature of an example, and the example's tensors."""
        kind: Literal["tensor", "tuple", "dict"] = "tensor"
        values: dict[Key, Any] = {0: example}
        if isinstance(example, Mapping):
            kind, values = "dict", dict(example)
        elif isinstance(example, tuple | list):
            kind, values = "tuple", dict(enumerate(example))
        fixed = {key: value for key, value in values.items() if isinstance(value, bool | int | float | str | None)}
        plain = tuple(key for key, value in values.items() if is_plain(value))
        encrypted = tuple(key for key in values if key not in fixed and key not in plain)
        if not encrypted:
            raise HemmError("The example holds no tensor to encrypt. Give a tensor, a tuple of them, or a dict.")
        tensors = {
            key: as_tensor(values[key], f"{describe(key)} of the example", plain=key in plain)
            for key in (*encrypted, *plain)
        }
        return Signature(kind, tuple(values), encrypted, plain, fixed), tensors

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], required: Sequence[Key]) -> dict[Key, Any]:
        """Returns a call's arguments by key. They may come as one tuple or dict, or be just the `required` ones."""
        first = args[0] if args else None
        if len(args) == 1 and self.kind == "dict" and isinstance(first, Mapping):
            args, kwargs = [], {**first, **kwargs}
        elif self.kind == "tuple" and isinstance(first, tuple):
            args = [*first, *args[1:]]
        keys = [key for key in self.keys if key in required] if len(args) == len(required) else self.keys
        values: dict[Key, Any] = dict(zip(keys, args, strict=False))
        values.update(kwargs.items())
        if len(values) != len(args) + len(kwargs) or not set(required) <= set(values) <= set(self.keys):
            raise HemmError(
                f"The model takes the inputs {list(required)}, as its example did, but got {len(args)} by position "
                f"and {list(kwargs)} by name."
            )
        for key, fixed in self.fixed.items():
            if values.get(key, fixed) is not fixed and not (type(values[key]) is type(fixed) and values[key] == fixed):
                raise HemmError(
                    f"{describe(key)} was {fixed!r} at conversion and cannot change. Convert the model again."
                )
        return values

    def pack(self, values: Mapping[Key, Any]) -> Any:
        """Returns the values in the structure of the example."""
        if self.kind == "dict":
            return dict(values)
        return tuple(values[key] for key in self.keys if key in values) if self.kind == "tuple" else values[0]

    def call(self, function: Any, values: Mapping[Key, Any]) -> Any:
        packed = self.pack({**self.fixed, **values})
        if self.kind == "dict":
            return function(**packed)
        return function(*packed) if self.kind == "tuple" else function(packed)
