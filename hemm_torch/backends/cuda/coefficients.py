"""The server's side of a plan in coefficients, on a device. It has no method that takes or makes a secret."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, cast

from hemm_torch.backends.coefficients.backend import CoefficientBackend
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.keys import Keys, KeySpec
from hemm_torch.backends.cuda import prime  # noqa: F401 (it registers the device's arithmetic)
from hemm_torch.backends.cuda.arrays import DeviceArray
from hemm_torch.backends.cuda.device import Device
from hemm_torch.backends.cuda.keys import ClientKeys, key_memory
from hemm_torch.core import Floats


class CudaCoefficientBackend:
    """Its ciphertexts hold device arrays, and the host's own code computes on them."""

    name: ClassVar[str] = "cuda"

    def __init__(self, device: Device, host: CoefficientBackend) -> None:
        self.device, self.parameters, self.add, self.add_plain = device, host.parameters, host.add, host.add_plain

    def keys_from(self, keys: Keys) -> Keys:
        """Returns keys that this backend takes. Each goes to the device when it is first used."""
        return _DeviceKeys(self.device, keys)

    def upload(self, xs: Sequence[Ciphertext]) -> list[Ciphertext]:
        return [x.map(partial(DeviceArray.sent, self.device)) for x in xs]

    def download(self, xs: Sequence[Ciphertext]) -> list[Ciphertext]:
        return [x.map(cast(Any, DeviceArray.fetched)) for x in xs]


@dataclass(frozen=True)
class _KeyPart:
    client: ClientKeys
    host: Hashable
    values: Floats

    @property
    def size(self) -> int:
        return self.values.size

    def export(self, target: Floats) -> None:
        target.reshape(self.values.shape)[...] = self.values


class _DeviceKeys(Mapping[KeySpec, Ciphertext]):
    def __init__(self, device: Device, host: Keys) -> None:
        self._device, self._host, self._client = device, host, ClientKeys()

    def __getitem__(self, spec: KeySpec) -> Ciphertext:
        def placed(name: str, values: Floats) -> Any:
            residues = key_memory(self._device).residues(_KeyPart(self._client, (spec, name), values))
            return DeviceArray(self._device, residues.view(values.shape))

        key = self._host[spec]
        return Ciphertext(key.basis, placed("b", key.b), placed("a", key.a))

    def __iter__(self) -> Iterator[KeySpec]:
        return iter(self._host)

    def __len__(self) -> int:
        return len(self._host)
