"""EC-ElGamal on the Rust kernels. A value is a multiple of the generator, so decryption is a discrete logarithm."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
import torch

from hemm_torch.backends.additive.backend import AdditiveBackend, Prices, out_of_range, rounded
from hemm_torch.backends.additive.circuit import Circuit
from hemm_torch.backends.additive.parameters import ElGamalParameters
from hemm_torch.backends.protocol import Ciphertext, KeyMaterial, KeyRequest, Secret
from hemm_torch.core import Counts, Floats, HemmError, Parameters

_PRICES = {"ristretto255": Prices(0.25e-6, 20e-6, 25e-6), "p256": Prices(1.0e-6, 90e-6, 130e-6)}
_POINT_BYTES = {"ristretto255": 32, "p256": 33}
# A baby or giant step, with its share of an inversion, in additions of ciphertexts.
_STEP = 2.5
# Such a table takes 90 MB.
_LARGEST_RADIUS = 2**20


class ElGamalBackend(AdditiveBackend):
    name: ClassVar[str] = "native"

    def __init__(self, parameters: Parameters) -> None:
        assert isinstance(parameters, ElGamalParameters)
        self.parameters = parameters

    @property
    def prices(self) -> Prices:
        return _PRICES[self.parameters.curve]

    def seconds(self, counts: Counts, limbs: int = 0) -> float:
        giant_steps = counts.decryptions * self.parameters.capacity / self._radius(counts.decryptions)
        return super().seconds(counts) + giant_steps * _STEP * self.prices.addition

    def ciphertext_size(self, limbs: int, *, fresh: bool) -> int:
        return 2 * _POINT_BYTES[self.parameters.curve]

    def key_size(self, request: KeyRequest) -> int:
        return _POINT_BYTES[self.parameters.curve]

    def generate_keys(self, request: KeyRequest) -> tuple[Secret, KeyMaterial]:
        secret = self._curve.SecretKey()
        return secret, secret.public()

    def encrypt(self, secret: Secret, slots: Floats, scale: float, limbs: int) -> list[Ciphertext]:
        return list(secret.encrypt(rounded(slots), torch.get_num_threads()))

    def encrypt_public(self, keys: KeyMaterial, slots: Floats, scale: float, limbs: int) -> list[Ciphertext]:
        return list(keys.encrypt(rounded(slots), torch.get_num_threads()))

    def decrypt(self, secret: Secret, xs: Sequence[Ciphertext], scale: float) -> Floats:
        table = _table(self._curve, self._radius(len(xs)))
        values = secret.decrypt(xs, table, self.parameters.capacity, torch.get_num_threads())
        if values is None:
            raise out_of_range(self.parameters)
        return np.array(values, dtype=np.float64)[:, None]

    def evaluate(self, keys: KeyMaterial, circuit: Circuit, xs: Sequence[Ciphertext]) -> list[Ciphertext]:
        sizes, threads = (circuit.inputs, circuit.registers), torch.get_num_threads()
        return list(self._curve.evaluate(sizes, circuit.code, circuit.ladders, circuit.outputs, xs, threads))

    def shift(self, keys: KeyMaterial, xs: Sequence[Ciphertext], values: Sequence[int]) -> list[Ciphertext]:
        return list(self._curve.shift(xs, values, torch.get_num_threads()))

    def write_secret(self, secret: Secret) -> bytes:
        return bytes(secret.write())

    def read_secret(self, item: bytes) -> Secret:
        return self._curve.SecretKey.read(item)

    def write_ciphertexts(self, xs: Sequence[Ciphertext]) -> list[bytes]:
        return list(self._curve.write(xs, torch.get_num_threads()))

    def read_ciphertexts(self, items: Sequence[bytes], limbs: int) -> list[Ciphertext]:
        with self._validating("A ciphertext"):
            return list(self._curve.read(items, torch.get_num_threads()))

    def write_keys(self, keys: KeyMaterial) -> list[bytes]:
        return [keys.write()]

    def read_keys(self, items: Iterable[bytes], request: KeyRequest) -> KeyMaterial:
        with self._validating("The public key"):
            return self._curve.PublicKey(b"".join(items))

    @property
    def _curve(self) -> Any:
        """The curve's native submodule. Each has the same names, which `native/src/additive/python.rs` defines."""
        return getattr(import_module("hemm_torch._native"), self.parameters.curve)

    def _radius(self, count: int) -> int:
        """Returns the table radius that balances baby steps with the giant steps of `count` values."""
        balanced = math.sqrt(max(1, count) * self.parameters.capacity / 2)
        return min(1 << int(balanced).bit_length(), self.parameters.capacity, _LARGEST_RADIUS)

    @contextmanager
    def _validating(self, what: str) -> Iterator[None]:
        try:
            yield
        except ValueError:
            raise HemmError(
                f"{what} holds an invalid point of {self.parameters.curve}, so it is damaged. Send it again."
            ) from None


@lru_cache(maxsize=4)
def _table(curve: Any, radius: int) -> Any:
    """Builds the table of baby steps for decryption. It depends on no key, so all clients share it."""
    return curve.Table(radius, torch.get_num_threads())
