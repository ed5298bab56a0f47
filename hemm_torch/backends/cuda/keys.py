"""Switching keys, which stay on the device while there is room, and are otherwise sent for each use."""

import threading
from collections.abc import Hashable
from functools import cache
from typing import Protocol
from weakref import WeakKeyDictionary

from torch import Tensor

from hemm_torch._native import Ring, SwitchKey, export_switch_key
from hemm_torch.backends.cuda.device import WORD_BYTES, Device
from hemm_torch.core import Floats, Parameters

# Keys leave this share of the memory to ciphertexts.
_SPARE_SHARE = 1 / 4
SLOT_GENERATOR = 3


class ClientKeys:
    """The residues of one client's keys that a device holds. They are freed with the last `Key` that refers to them."""

    def __init__(self) -> None:
        self.residues: dict[Hashable, Tensor] = {}


class HostKey(Protocol):
    """Residues of the host that a device may hold."""

    @property
    def client(self) -> ClientKeys: ...

    @property
    def host(self) -> Hashable:
        """What tells it from the client's other keys."""

    @property
    def size(self) -> int: ...

    def export(self, target: Floats) -> None:
        """Writes its `size` residues."""


class Key:
    """A switching key of the host, on `ring` with these `parameters`. A rotation key has a `step`."""

    def __init__(
        self, client: ClientKeys, host: SwitchKey, ring: Ring, parameters: Parameters, step: int | None = None
    ) -> None:
        self.client, self.host, self.ring, self.limbs = client, host, ring, host.limbs
        self.digits = len(parameters.digits(self.limbs))
        self.size = len(parameters.key_primes(self.limbs)) * self.digits * 2 * parameters.ring_degree
        conjugates, turns = divmod(step or 0, parameters.slots)
        order = 2 * parameters.ring_degree
        self.galois = pow(SLOT_GENERATOR, turns, order) * (-1 if conjugates else 1) % order

    def export(self, target: Floats) -> None:
        """Writes the key by prime, digit, part and position."""
        export_switch_key(self.ring, self.host, target)


class KeyMemory:
    """Decides which keys one device holds."""

    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.RLock()
        # From the client that has waited longest to the latest.
        self._clients: WeakKeyDictionary[ClientKeys, None] = WeakKeyDictionary()

    def residues(self, key: HostKey) -> Tensor:
        """Returns the key on the device. The caller holds it until its kernel is launched."""
        device, own = self._device, key.client
        with self._lock:
            self._clients[own] = self._clients.pop(own, None)
            if (residues := own.residues.get(key.host)) is not None:
                return residues
            # A client's own keys never give way to each other, as a model reads them in a cycle.
            others = (client for client in list(self._clients) if client.residues and client is not own)
            while not (fits := device.has_room(key.size * WORD_BYTES, _SPARE_SHARE)) and (other := next(others, None)):
                other.residues.clear()
            staging = device.staging(key.size)
            key.export(staging.numpy())
            residues = device.upload(staging)
            if fits:
                own.residues[key.host] = residues
            return residues

    def clear(self) -> None:
        with self._lock:
            for client in list(self._clients):
                client.residues.clear()


@cache
def key_memory(device: Device) -> KeyMemory:
    return KeyMemory(device)
