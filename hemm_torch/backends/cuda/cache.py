"""Encoded and encrypted weights, kept on the device while there is room."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

from torch import Tensor

from hemm_torch.backends.cache import PlaintextCache, plaintext_bytes
from hemm_torch.backends.cuda.arrays import DeviceArray
from hemm_torch.backends.cuda.backend import CudaBackend
from hemm_torch.backends.cuda.device import Device
from hemm_torch.backends.protocol import Backend, Ciphertext
from hemm_torch.core import Floats

# More than keys leave, since a call reads each key many times and each weight once.
_SPARE_SHARE = 3 / 8
# The most that goes to what products have prepared for their clients.
_PREPARED_SHARE = 1 / 8


class DeviceCache(PlaintextCache):
    """Weights that do not fit are sent again on each call: as their values, which the device encodes."""

    def __init__(self, device: Device) -> None:
        super().__init__(device.total_bytes * _PREPARED_SHARE)
        self._device = device

    def matrix(self, owner: Hashable, values: Callable[[], Floats]) -> Tensor:
        def uploaded() -> tuple[Tensor, int]:
            return (tensor := self._device.upload(values())), tensor.nbytes

        return self._kept(("matrix", owner), uploaded)

    def placed(self, values: Floats) -> Any:
        return DeviceArray(self._device, self._device.upload(values))

    def array(self, owner: Hashable, values: Floats) -> Any:
        return DeviceArray(self._device, self.matrix(owner, lambda: values))

    def ciphertexts(self, backend: Backend, owner: Hashable, xs: Sequence[Any]) -> list[Ciphertext]:
        def uploaded() -> tuple[list[Ciphertext], int]:
            size = plaintext_bytes(backend.parameters, 2 * sum(x.limbs for x in xs))
            return cast(CudaBackend, backend).upload(xs), size

        return self._kept(("ciphertexts", owner), uploaded)

    def _has_room(self, size: int) -> bool:
        return self._device.has_room(size, _SPARE_SHARE)
