"""Carries public CKKS objects between SEAL and the native kernels, which share roots of unity and the slot order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tenseal import sealapi

from hemm_torch._native import Prime
from hemm_torch.backends.seal import files
from hemm_torch.backends.seal.ckks import SealCkks
from hemm_torch.core.errors import HemmError

_UNSEEDED = b"\0"


class SealBridge:
    """The native side is in its wire form. A key's digits and the public key are ciphertexts over more primes."""

    def __init__(self, seal: SealCkks) -> None:
        self._seal, parameters = seal, seal.parameters
        self._degree, self._primes = parameters.ring_degree, parameters.chain + parameters.special
        self._packers = [Prime(self._degree, prime, torch.get_num_threads) for prime in self._primes]

    def from_ciphertexts(self, xs: Sequence[Any]) -> list[bytes]:
        return [self._packed(parts, range(parts.shape[1])) for parts in files.residues(xs)]

    def to_ciphertexts(self, items: Sequence[bytes], limbs: int) -> list[Any]:
        return self._loaded(sealapi.Ciphertext, self._seal.parms_ids[limbs], items, limbs)

    def from_public_key(self, key: Any) -> bytes:
        return self.from_ciphertexts([key.data()])[0]

    def to_public_key(self, item: bytes) -> Any:
        return self._loaded(sealapi.PublicKey, self._seal.context.key_parms_id(), [item], len(self._primes))[0]

    def from_switch_key(self, digits: Sequence[Any], limbs: int, galois_element: int = 1) -> list[bytes]:
        """Only the part that serves `limbs` primes.

        SEAL switches from the rotated secret to the secret, and the native kernels from the secret to the one
        rotated back. So rotating all of SEAL's key back gives theirs.
        """
        back = self._sources(pow(galois_element, -1, 2 * self._degree))
        kept = [*range(limbs), len(self._primes) - 1]
        held = files.residues([digit.data() for digit in digits[:limbs]])
        return [self._packed(parts.take(back, -1), kept) for parts in held]

    def _sources(self, galois_element: int) -> np.ndarray:
        """Where each NTT value comes from under X -> X^element."""
        bits = self._degree.bit_length() - 1
        reverse = np.arange(self._degree).reshape((2,) * bits).T.ravel()
        sources: np.ndarray = reverse[(2 * reverse + 1) * galois_element % (2 * self._degree) // 2]
        return sources

    def _packed(self, parts: files.Residues, kept: Sequence[int]) -> bytes:
        limbs = (self._packers[index].pack(part[index].astype(np.float64)) for part in parts for index in kept)
        return b"".join([_UNSEEDED, *limbs])

    def _unpacked(self, item: bytes, limbs: int) -> files.Residues:
        if not item.startswith(_UNSEEDED):
            raise HemmError("This ciphertext or key was not made under SEAL's keys. Use the client that made it.")
        centred, start = np.empty((2, limbs, self._degree)), len(_UNSEEDED)
        for part in centred:
            for limb, packer, prime in zip(part, self._packers, self._primes, strict=False):
                end = start + self._degree // 8 * prime.bit_length()
                packer.unpack(limb, item[start:end])
                limb += prime * (limb < 0)
                start = end
        return centred.astype(np.uint64)

    def _loaded(self, kind: type[Any], parms_id: Sequence[int], items: Sequence[bytes], limbs: int) -> list[Any]:
        framed = [files.framed_ciphertext(parms_id, self._unpacked(item, limbs)) for item in items]
        return files.read(self._seal.context, kind, framed)
