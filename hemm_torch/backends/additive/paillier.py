"""Paillier: `phe` makes the keys and decrypts, and sums are `gmpy2` products modulo n²."""

import importlib
import math
import secrets
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, cycle
from typing import Any, ClassVar

import numpy as np
import torch

from hemm_torch.backends.additive.backend import AdditiveBackend, Prices, out_of_range, rounded
from hemm_torch.backends.additive.circuit import Circuit
from hemm_torch.backends.additive.parameters import PaillierParameters
from hemm_torch.backends.protocol import Ciphertext, KeyMaterial, KeyRequest, Secret
from hemm_torch.core import Floats, HemmError, Parameters

_PRICES_AT_3072_BITS = Prices(12e-6, 6e-3, 6e-3)


class PaillierBackend(AdditiveBackend):
    name: ClassVar[str] = "phe"

    def __init__(self, parameters: Parameters) -> None:
        assert isinstance(parameters, PaillierParameters)
        self.parameters = parameters
        try:
            self._phe, self._gmpy2 = importlib.import_module("phe"), importlib.import_module("gmpy2")
        except ImportError as error:
            raise HemmError(
                f"scheme='paillier' needs phe and gmpy2 ({error}). Install 'hemm-torch[paillier]'."
            ) from error

    @property
    def prices(self) -> Prices:
        growth, (addition, encryption, decryption) = self.parameters.key_bits / 3072, _PRICES_AT_3072_BITS
        return Prices(addition * growth**1.7, encryption * growth**2.7, decryption * growth**2.7)

    def ciphertext_size(self, limbs: int, *, fresh: bool) -> int:
        return self.parameters.key_bits // 4

    def key_size(self, request: KeyRequest) -> int:
        return self.parameters.key_bits // 8

    def generate_keys(self, request: KeyRequest) -> tuple[Secret, KeyMaterial]:
        public, secret = self._phe.generate_paillier_keypair(n_length=self.parameters.key_bits)
        return secret, public

    def encrypt(self, secret: Secret, slots: Floats, scale: float, limbs: int) -> list[Ciphertext]:
        """Encrypts with the factors of n. Modulo p², a random p-th power is a random n-th power, and 8 times faster."""
        gmpy2, p_square, q_square = self._gmpy2, secret.psquare, secret.qsquare
        inverse = gmpy2.invert(p_square, q_square)

        def mask(_: object) -> Ciphertext:
            low, high = (gmpy2.powmod(1 + secrets.randbelow(p - 1), p, p * p) for p in (secret.p, secret.q))
            return low + (high - low) * inverse % q_square * p_square

        return self.shift(secret.public_key, self._threaded(mask, range(len(slots))), rounded(slots))

    def encrypt_public(self, keys: KeyMaterial, slots: Floats, scale: float, limbs: int) -> list[Ciphertext]:
        return self._threaded(lambda value: self._gmpy2.mpz(keys.raw_encrypt(value % keys.n)), rounded(slots))

    def decrypt(self, secret: Secret, xs: Sequence[Ciphertext], scale: float) -> Floats:
        n, bound = secret.public_key.n, self.parameters.capacity
        values = [(value + bound) % n - bound for value in self._threaded(secret.raw_decrypt, list(map(int, xs)))]
        if max(values) > bound:
            raise out_of_range(self.parameters)
        return np.array(values, dtype=np.float64)[:, None]

    def evaluate(self, keys: KeyMaterial, circuit: Circuit, xs: Sequence[Ciphertext]) -> list[Ciphertext]:
        """Runs the circuit on one thread, because a modular product is too short to repay handing over the GIL."""
        gmpy2, modulus = self._gmpy2, self._gmpy2.mpz(keys.nsquare)

        def block(start: int) -> list[Ciphertext]:
            return circuit.interpret(
                xs[start : start + circuit.inputs],
                gmpy2.mpz(1),
                add=lambda x, y: x * y % modulus,
                negate=lambda x: gmpy2.invert(x, modulus),
                multiply=lambda x, scalar: gmpy2.powmod(x, scalar, modulus),
            )

        try:
            return list(chain.from_iterable(map(block, range(0, len(xs), circuit.inputs))))
        except ZeroDivisionError:
            raise HemmError("A ciphertext has no inverse under its key, so it is damaged. Send it again.") from None

    def shift(self, keys: KeyMaterial, xs: Sequence[Ciphertext], values: Sequence[int]) -> list[Ciphertext]:
        n, modulus = self._gmpy2.mpz(keys.n), self._gmpy2.mpz(keys.nsquare)
        return [x * (1 + value * n) % modulus for x, value in zip(xs, cycle(values))]

    def write_secret(self, secret: Secret) -> bytes:
        return b"".join(prime.to_bytes(self.key_size(KeyRequest()), "big") for prime in (secret.p, secret.q))

    def read_secret(self, item: bytes) -> Secret:
        size = self.key_size(KeyRequest())
        p, q = int.from_bytes(item[:size], "big"), int.from_bytes(item[size:], "big")
        return self._phe.PaillierPrivateKey(self.read_keys([(p * q).to_bytes(size, "big")], KeyRequest()), p, q)

    def write_ciphertexts(self, xs: Sequence[Ciphertext]) -> list[bytes]:
        return [int(x).to_bytes(self.ciphertext_size(0, fresh=False), "big") for x in xs]

    def read_ciphertexts(self, items: Sequence[bytes], limbs: int) -> list[Ciphertext]:
        if not all(len(item) == self.ciphertext_size(0, fresh=False) and any(item) for item in items):
            raise HemmError("A ciphertext is zero or has the wrong size, so it is damaged. Send it again.")
        return [self._gmpy2.mpz(int.from_bytes(item, "big")) for item in items]

    def write_keys(self, keys: KeyMaterial) -> list[bytes]:
        return [keys.n.to_bytes(self.key_size(KeyRequest()), "big")]

    def read_keys(self, items: Iterable[bytes], request: KeyRequest) -> KeyMaterial:
        n = int.from_bytes(b"".join(items), "big")
        if n.bit_length() != self.parameters.key_bits or math.gcd(n, self._gmpy2.primorial(2**12)) != 1:
            raise HemmError("The public key has the wrong size or a small factor, so it is damaged. Send it again.")
        return self._phe.PaillierPublicKey(n)

    def _threaded(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        def release_the_gil() -> None:
            self._gmpy2.get_context().allow_release_gil = True

        with ThreadPoolExecutor(torch.get_num_threads(), initializer=release_the_gil) as pool:
            return list(pool.map(function, items))
