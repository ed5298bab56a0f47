"""Backends in which Microsoft SEAL handles the secret key, and the native kernels do all public arithmetic.

The two share their roots of unity and their slot order, so objects pass between them as arrays of NTT values. A public
key, and each digit of a switching key, passes as a ciphertext over more primes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
import torch

from hemm_torch._native import Prime
from hemm_torch.backends.native import NativeBackend, NativeKeys
from hemm_torch.backends.native_bfv import NativeBfv
from hemm_torch.backends.protocol import Ciphertext, KeyRequest, Secret
from hemm_torch.backends.seal import files, sealapi
from hemm_torch.backends.seal.backend import SealBackend, SealKeys, result_of
from hemm_torch.backends.seal.bfv import SealBfv
from hemm_torch.backends.seal.ckks import SealCkks
from hemm_torch.core import Counts, ExactParameters, Floats, HemmError, Traits

# Seconds for one residue that passes through one of SEAL's files.
_CROSSING = 40e-9
_UNSEEDED = b"\0"


class SealNativeBackend(NativeBackend):
    """Converts keys and ciphertexts to the native format as soon as SEAL has made them, so a server never runs SEAL."""

    name: ClassVar[str] = "tenseal+native"
    traits: ClassVar[Traits] = Traits(
        max_ring_degree=SealCkks.traits.max_ring_degree,
        max_prime_bits=NativeBackend.traits.max_prime_bits,
        shared_product_cost=NativeBackend.traits.shared_product_cost,
        hybrid_key_switching=False,
        centred_digits=True,
        hoists_sums=True,
        encodes_periods=True,
    )
    _seal_type: ClassVar[type[SealBackend]] = SealCkks

    @cached_property
    def seal(self) -> SealBackend:
        return self._seal_type(self.parameters)

    @cached_property
    def _packers(self) -> list[tuple[int, Prime]]:
        primes = self.parameters.chain + self.parameters.special
        return [(prime, Prime(self.parameters.ring_degree, prime, torch.get_num_threads)) for prime in primes]

    def generate_keys(self, request: KeyRequest) -> tuple[Secret, NativeKeys]:
        secret = sealapi.KeyGenerator(self.seal.context).secret_key()
        return secret, self.keys_for(secret, request)

    def keys_for(self, secret: Secret, request: KeyRequest) -> NativeKeys:
        generator = sealapi.KeyGenerator(self.seal.context, secret)
        public = result_of(generator.create_public_key, kind=sealapi.PublicKey)
        keys = NativeKeys(self.ring.read_public_key(self._from_seal([public.data()])[0]), {})
        if limbs := request.relinearization:
            relinearization = result_of(generator.create_relin_keys, kind=sealapi.RelinKeys)
            digits = self._switch_key_from_seal(relinearization.key(2), limbs)
            keys.switching[None] = self.ring.read_switch_key(digits, None, limbs)
        # One at a time, as each of SEAL's keys spans the whole chain.
        for step, limbs in sorted(request.rotations.items()):
            element = self.seal.galois_element(step)
            galois = result_of(generator.create_galois_keys, [element], kind=sealapi.GaloisKeys)
            digits = self._switch_key_from_seal(galois.key(element), limbs, element)
            keys.switching[step] = self.ring.read_switch_key(digits, step, limbs)
        return keys

    def encrypt(self, secret: Secret, slots: Floats, scale: float, limbs: int) -> list[Ciphertext]:
        return self.read_ciphertexts(self._from_seal(self.seal.encrypt(secret, slots, scale, limbs)), limbs)

    def encrypt_public(self, keys: NativeKeys, slots: Floats, scale: float, limbs: int) -> list[Ciphertext]:
        item, parms_id = self.ring.write_public_key(keys.public), self.seal.context.key_parms_id()
        (public,) = self._to_seal(sealapi.PublicKey, parms_id, [item], len(self._packers))
        xs = self.seal.encrypt_public(SealKeys(public, None, None), slots, scale, limbs)
        return self.read_ciphertexts(self._from_seal(xs), limbs)

    def decrypt(self, secret: Secret, xs: Sequence[Ciphertext], scale: float) -> Floats:
        runs = (
            self._to_seal(sealapi.Ciphertext, self.seal.parms_ids[limbs], self.write_ciphertexts(list(run)), limbs)
            for limbs, run in groupby(xs, lambda x: x.limbs)
        )
        return np.concatenate([self.seal.decrypt(secret, run, scale) for run in runs])

    def write_secret(self, secret: Secret) -> bytes:
        return self.seal.write_secret(secret)

    def read_secret(self, item: bytes) -> Secret:
        return self.seal.read_secret(item)

    def seconds(self, counts: Counts, limbs: int) -> float:
        secret_work = Counts(encryptions=counts.encryptions, decryptions=counts.decryptions)
        crossing = (counts.encryptions + counts.decryptions) * 2 * limbs * self.parameters.ring_degree * _CROSSING
        public_work = replace(counts, encryptions=0, decryptions=0)
        return super().seconds(public_work, limbs) + self.seal.seconds(secret_work, limbs) + crossing

    def _sample_size(self, primes: tuple[int, ...], *, seeded: bool) -> int:
        """Ignores `seeded`, because the native kernels cannot expand SEAL's seeds."""
        return super()._sample_size(primes, seeded=False)

    def _from_seal(self, xs: Sequence[Any]) -> list[bytes]:
        """Converts SEAL's ciphertexts to the native wire format."""
        held = zip(xs, files.residues(xs), strict=True)
        transformed = (parts if x.is_ntt_form() else self._transformed(parts, inverse=False) for x, parts in held)
        return [self._packed(parts, range(parts.shape[1])) for parts in transformed]

    def _to_seal(self, kind: type[Any], parms_id: Sequence[int], items: Sequence[bytes], limbs: int) -> list[Any]:
        """Converts items in the native wire format to SEAL's objects of the given `kind`."""
        ntt, held = self.seal.ntt_form or kind is sealapi.PublicKey, (self._unpacked(item, limbs) for item in items)
        transformed = (parts if ntt else self._transformed(parts, inverse=True) for parts in held)
        framed = [files.framed_ciphertext(parms_id, parts, ntt=ntt) for parts in transformed]
        return files.read(self.seal.context, kind, framed)

    def _transformed(self, parts: files.Residues, *, inverse: bool) -> files.Residues:
        """Applies the NTT, or its inverse, to a `(parts, limbs, N)` ciphertext. SEAL keeps BFV's as coefficients."""
        limbs = []
        for limb, (prime, packer) in zip(parts.swapaxes(0, 1), self._packers, strict=False):
            centred = np.empty(limb.shape)
            packer.transform(centred, limb.astype(np.float64) - prime * (limb > prime // 2), inverse)
            limbs.append(centred + prime * (centred < 0))
        return np.stack(limbs, axis=1).astype(np.uint64)

    def _switch_key_from_seal(self, digits: Sequence[Any], limbs: int, galois_element: int = 1) -> list[bytes]:
        """Converts the part of one of SEAL's switching keys that serves `limbs` primes to the native wire format.

        SEAL switches from the rotated secret to the secret, and the native kernels from the secret to the one
        rotated back. So rotating all of SEAL's key back gives theirs.
        """
        degree = self.parameters.ring_degree
        reverse = np.arange(degree).reshape((2,) * (degree.bit_length() - 1)).T.ravel()
        # Where each NTT value comes from under the inverse of X -> X^galois_element.
        sources = reverse[(2 * reverse + 1) * pow(galois_element, -1, 2 * degree) % (2 * degree) // 2]
        kept = [*range(limbs), len(self._packers) - 1]
        held = files.residues([digit.data() for digit in digits[:limbs]])
        return [self._packed(parts.take(sources, -1), kept) for parts in held]

    def _packed(self, parts: files.Residues, kept: Sequence[int]) -> bytes:
        limbs = (self._packers[index][1].pack(part[index].astype(np.float64)) for part in parts for index in kept)
        return b"".join([_UNSEEDED, *limbs])

    def _unpacked(self, item: bytes, limbs: int) -> files.Residues:
        if not item.startswith(_UNSEEDED):
            raise HemmError("This ciphertext or key was not made under SEAL's keys. Use the client that made it.")
        centred, start = np.empty((2, limbs, self.parameters.ring_degree)), len(_UNSEEDED)
        for part in centred:
            for limb, (prime, packer) in zip(part, self._packers, strict=False):
                end = start + self.parameters.ring_degree // 8 * prime.bit_length()
                packer.unpack(limb, item[start:end])
                limb += prime * (limb < 0)
                start = end
        return centred.astype(np.uint64)


class SealNativeBfv(SealNativeBackend, NativeBfv):
    traits: ClassVar[Traits] = NativeBfv.traits
    parameters: ExactParameters
    _seal_type: ClassVar[type[SealBackend]] = SealBfv
