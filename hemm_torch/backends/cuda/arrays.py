"""An array on a device that NumPy's own functions accept, so that one code multiplies in coefficients everywhere."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from hemm_torch.backends.cuda.device import Batch, Device
from hemm_torch.backends.cuda.values import require

_Index: TypeAlias = Any


class DeviceArray:
    """It has as much of `numpy.ndarray` as the server's side of the coefficient formats uses.

    `np.empty(shape, like=x)` gives an array on the device of `x`. Nothing comes back to the host by accident, since a
    function of NumPy that is not provided for raises a `TypeError`.
    """

    def __init__(self, device: Device, tensor: Tensor) -> None:
        self.device, self.tensor = device, tensor
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.itemsize, self.nbytes = tensor.itemsize, tensor.nbytes
        self.strides = tuple(stride * self.itemsize for stride in tensor.stride())

    @staticmethod
    def sent(device: Device, array: NDArray[Any]) -> Any:
        return DeviceArray(device, device.upload(array))

    def fetched(self) -> NDArray[Any]:
        """Waits for the kernels that make this array, and returns a copy on the host."""
        return self.tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()

    def rows(self, shape: Sequence[int] | None = None) -> Batch:
        """Returns the runs along the last axis, after broadcasting to `shape`. Each must be contiguous."""
        view = self.tensor if shape is None else self.tensor.broadcast_to(tuple(shape))
        *sizes, width = view.shape
        require(width == 1 or view.stride(-1) == 1, "the arrays must have contiguous rows")
        if view.is_contiguous():
            return Batch(view, width * self.itemsize)
        offsets = np.ix_(*(np.arange(size) * stride for size, stride in zip(sizes, view.stride(), strict=False)))
        return Batch(self.device.upload(view.data_ptr() + self.itemsize * np.ravel(sum(offsets))), 0)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[DeviceArray]:
        return map(self._beside, self.tensor)

    def __getitem__(self, index: _Index) -> DeviceArray:
        return self._beside(self.tensor[self._unwrapped(index)])

    def __setitem__(self, index: _Index, values: DeviceArray) -> None:
        self.tensor[self._unwrapped(index)] = values.tensor

    def __neg__(self) -> DeviceArray:
        return self._beside(-self.tensor)

    @property
    def T(self) -> DeviceArray:  # noqa: N802
        return self._beside(self.tensor.T)

    def reshape(self, *shape: Any) -> DeviceArray:
        return self._beside(self.tensor.reshape(*shape))

    def transpose(self, *axes: int) -> DeviceArray:
        return self._beside(self.tensor.permute(axes))

    def swapaxes(self, first: int, second: int) -> DeviceArray:
        return self._beside(self.tensor.swapaxes(first, second))

    def take(self, indices: NDArray[Any]) -> DeviceArray:
        return self._beside(self.tensor.take(self.device.upload(indices)))

    def copy(self) -> DeviceArray:
        return self._beside(self.device.empty(*self.shape).copy_(self.tensor))

    def max(self) -> float:
        return float(self.tensor.max())

    def min(self) -> float:
        return float(self.tensor.min())

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(f"this array is on {self.device.name}")

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: DeviceArray, **options: Any) -> Any:
        if function is not np.matmul:
            return NotImplemented
        return self._beside(torch.mm(operands[0].tensor, operands[1].tensor, out=options["out"][0].tensor))

    def __array_function__(self, function: Callable[..., Any], types: object, arguments: Any, options: Any) -> Any:
        if function in (np.empty, np.zeros):
            tensor = self.device.empty(*np.atleast_1d(arguments[0]).tolist())
            return self._beside(tensor.zero_() if function is np.zeros else tensor)
        if function not in _FUNCTIONS:
            return NotImplemented
        result = _FUNCTIONS[function](*self._unwrapped(arguments), **options)
        return self._beside(result) if isinstance(result, Tensor) else list(map(self._beside, result))

    def _beside(self, tensor: Tensor) -> DeviceArray:
        return DeviceArray(self.device, tensor)

    def _unwrapped(self, value: Any) -> Any:
        """Puts a tensor on the device in the place of each array."""
        if isinstance(value, tuple | list):
            return type(value)(map(self._unwrapped, value))
        if isinstance(value, np.ndarray):
            return self.device.upload(value)
        return value.tensor if isinstance(value, DeviceArray) else value


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.ascontiguousarray: Tensor.contiguous,
    np.broadcast_to: torch.broadcast_to,
    np.concatenate: lambda parts, axis: torch.cat(parts, axis),
    np.flip: lambda x, axis: x.flip(axis),
    np.moveaxis: torch.moveaxis,
    np.pad: lambda x, widths: F.pad(x, [width for pair in reversed(widths) for width in pair]),
    np.split: lambda x, count, axis: x.tensor_split(count, axis),
    np.stack: lambda parts, axis: torch.stack(parts, axis),
    sliding_window_view: lambda x, size, axis: x.unfold(axis, size, 1),
}
