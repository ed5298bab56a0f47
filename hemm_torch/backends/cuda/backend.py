"""The server's side of the native backend, on a device. It has no method that takes or makes a secret."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar

from hemm_torch._native import Ciphertext as HostCiphertext
from hemm_torch._native import SwitchKey, export_ciphertext, import_ciphertext
from hemm_torch.backends.coefficients.backend import CoefficientBackend
from hemm_torch.backends.cuda.bootstrapping import DeviceBootstrapping
from hemm_torch.backends.cuda.coefficients import CudaCoefficientBackend
from hemm_torch.backends.cuda.device import WORD_BYTES, Device
from hemm_torch.backends.cuda.keys import ClientKeys, Key
from hemm_torch.backends.cuda.ring import DeviceRing
from hemm_torch.backends.cuda.values import Ciphertext, ciphertexts
from hemm_torch.backends.native import NativeArithmetic, NativeBackend, NativeKeys
from hemm_torch.core import Floats, Parameters, Traits


class CudaBackend(NativeArithmetic):
    """Keys and files belong to the `host` backend, whose ciphertexts it gives back bit for bit."""

    name: ClassVar[str] = "cuda"
    traits: ClassVar[Traits] = NativeBackend.traits

    def __init__(self, device: Device, host: NativeBackend) -> None:
        self.device, self.host, self.parameters = device, host, host.parameters
        self._entry = Parameters(self.parameters.ring_degree, self.parameters.base, (), self.parameters.special[:1], 0)

    @cached_property
    def ring(self) -> Any:
        return DeviceRing(self.device, self.parameters)

    @cached_property
    def bootstrapping(self) -> Any:
        return DeviceBootstrapping(self.ring, DeviceRing(self.device, self._entry))

    def keys_from(self, keys: NativeKeys) -> NativeKeys:
        """Returns keys that this backend takes. Each goes to the device when it is first used."""
        client = ClientKeys()

        def own(key: SwitchKey, parameters: Parameters, step: int | None = None) -> Any:
            return Key(client, key, self.host.ring, parameters, step)

        switching = {step: own(key, self.parameters, step) for step, key in keys.switching.items()}
        raising = tuple(map(own, keys.raising, (self._entry, self.parameters)))
        modules = {rank: [own(key, self._entry) for key in parts] for rank, parts in keys.modules.items()}
        return NativeKeys(keys.public, switching, raising, modules)

    def upload(self, xs: Sequence[HostCiphertext]) -> list[Ciphertext]:
        results = []
        for x in xs:
            staging = self.device.staging(1, x.limbs, 2, self.parameters.ring_degree)
            export_ciphertext(self.host.ring, x, staging.view(-1).numpy())
            results += ciphertexts(self.device.upload(staging))
        return results

    def download(self, xs: Sequence[Ciphertext]) -> list[HostCiphertext]:
        """Waits for the kernels that make these ciphertexts."""
        degree, results = self.parameters.ring_degree, []
        for memory, address, limbs in xs:
            residues = memory.view(-1).narrow(0, (address - memory.data_ptr()) // WORD_BYTES, limbs * 2 * degree)
            results.append(import_ciphertext(self.host.ring, residues.view(limbs, 2, degree).cpu().numpy()))
        return results

    def encrypt_public(self, keys: NativeKeys, slots: Floats, scale: float, limbs: int) -> list[Ciphertext]:
        """All sampling stays on the host."""
        return self.upload(self.host.encrypt_public(keys, slots, scale, limbs))


@lru_cache(maxsize=8)
def backend_on(device: Device, host: NativeBackend | CoefficientBackend) -> Any:
    """It is cached, so all clients with these parameters share its tables."""
    return CudaCoefficientBackend(device, host) if isinstance(host, CoefficientBackend) else CudaBackend(device, host)
