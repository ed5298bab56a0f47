"""The base of real and traced encrypted tensors, which behave like a `torch.Tensor` whose values cannot be read."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from hemm_torch.core import HemmError, UnsupportedError
from hemm_torch.tensor.store import Call
from hemm_torch.tensor.table import call_handler, is_in_place, name_of
from hemm_torch.tensor.view import View


class EncryptedValueError(HemmError):
    """Code asked for a value that is encrypted."""


class _PlainTargetError(HemmError, TypeError):
    """As a `TypeError` it makes Python evaluate `plain += encrypted` as `plain = plain + encrypted`."""


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Operand, *others: Any) -> Any:
        return self.__torch_function__(function, (), (*others, self) if reflected else (self, *others))

    return method


def _reading(how: str) -> Callable[..., NoReturn]:
    def method(self: Operand, *args: Any, **kwargs: Any) -> NoReturn:
        raise EncryptedValueError(
            f"{how} needs the tensor's value, which is encrypted. Call client.decrypt on it first."
        )

    return method


class Operand:
    # NumPy then leaves `array + encrypted` to our reflected operators.
    __array_ufunc__ = None
    device = torch.device("cpu")
    requires_grad = is_cuda = is_nested = False

    def __init__(self, view: View, dtype: torch.dtype) -> None:
        self._view = view
        self.dtype = dtype
        # Views of one tensor share a count of its changes in place.
        self._changes, self._changes_seen = [0], 0

    @property
    def contents(self) -> View:
        if self._changes[0] != self._changes_seen:
            raise HemmError(
                "This tensor shares its elements with one that was changed in place, which encrypted tensors cannot "
                "follow. Write y = x + 1 for x += 1, or clone() the view first."
            )
        return self._view

    def derived(self, view: View, *others: Any) -> Any:
        """Wraps `view` in a new tensor of this class, with the dtype that an operation with `others` would give."""
        dtypes = [other.dtype for other in others if isinstance(other, Operand | torch.Tensor) and other.ndim]
        return type(self)(view, max([self.dtype, *dtypes], key=lambda dtype: (dtype.is_floating_point, dtype.itemsize)))

    def aliased(self, index: torch.Tensor) -> Any:
        """Returns a view of the same stored elements, in the shape and the order that `index` gives."""
        if index.numel() == 0:
            raise HemmError(f"This leaves an empty tensor of shape {tuple(index.shape)}, which cannot be encrypted.")
        result = self.derived(View(self.contents.store, index))
        if index.untyped_storage().data_ptr() == self._view.index.untyped_storage().data_ptr():
            result._changes, result._changes_seen = self._changes, self._changes_seen
        return result

    def overwrite(self, result: Operand) -> Operand:
        if result.contents.store is not self._view.store:
            self._changes[0] += 1
            self._changes_seen += 1
        self._view = result.contents
        return self

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args = tuple(torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x for x in args)
        call = Call(function, args, kwargs or {})
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Operand))
        in_place = is_in_place(function)
        if in_place and not isinstance(args[0], Operand):
            raise _PlainTargetError(
                f"{name_of(function)} cannot write encrypted values into a plain tensor. Assign the result."
            )
        result = first.contents.store.perform(call, partial(call_handler, *call))
        return args[0].overwrite(result) if in_place else result

    def __getattr__(self, name: str) -> Any:
        method = None if name.startswith("_") else getattr(torch.Tensor, name, None)
        if not callable(method):
            raise AttributeError(f"An encrypted tensor has no attribute {name!r}")
        return lambda *args, **kwargs: self.__torch_function__(method, (), (self, *args), kwargs)

    @property
    def shape(self) -> torch.Size:
        return self._view.index.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Any:  # noqa: N802
        return self.permute(tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Any:  # noqa: N802
        return self.transpose(-2, -1)

    def __len__(self) -> int:
        return len(self._view.index)

    def __iter__(self) -> Iterator[Any]:
        yield from self.unbind()

    def __copy__(self) -> Any:
        return self.derived(self.contents)

    def __deepcopy__(self, memo: object) -> Any:
        # Ciphertexts and keys never change, so a copy can share them.
        return copy.copy(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        def refuse() -> NoReturn:
            raise UnsupportedError(
                "assigning to part of an encrypted tensor is not supported (use torch.cat or a mask)"
            )

        self.contents.store.perform(Call(torch.Tensor.__setitem__, (self, key, value), {}), refuse)

    __add__, __radd__ = _operator(torch.add), _operator(torch.add, reflected=True)
    __sub__, __rsub__ = _operator(torch.sub), _operator(torch.sub, reflected=True)
    __mul__, __rmul__ = _operator(torch.mul), _operator(torch.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(torch.div), _operator(torch.div, reflected=True)
    __iadd__, __isub__ = _operator(torch.Tensor.add_), _operator(torch.Tensor.sub_)
    __imul__, __itruediv__ = _operator(torch.Tensor.mul_), _operator(torch.Tensor.div_)
    __matmul__, __rmatmul__ = _operator(torch.matmul), _operator(torch.matmul, reflected=True)
    __pow__, __rpow__ = _operator(torch.pow), _operator(torch.pow, reflected=True)
    __neg__, __pos__, __abs__ = _operator(torch.neg), _operator(torch.positive), _operator(torch.abs)
    __invert__ = _operator(torch.bitwise_not)
    __mod__, __floordiv__ = _operator(torch.remainder), _operator(torch.floor_divide)
    __getitem__ = _operator(torch.Tensor.__getitem__)
    __gt__, __ge__, __lt__, __le__ = (_operator(function) for function in (torch.gt, torch.ge, torch.lt, torch.le))
    __eq__, __ne__ = _operator(torch.eq), _operator(torch.ne)
    __hash__ = object.__hash__

    __bool__, __float__, __int__ = _reading("An if or a bool()"), _reading("float()"), _reading("int()")
    __array__ = numpy = _reading("Conversion to NumPy")
    item, tolist = _reading("item()"), _reading("tolist()")
