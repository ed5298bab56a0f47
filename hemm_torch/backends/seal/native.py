"""The backend in which Microsoft SEAL does all that is secret, and the native kernels all that is public."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import ClassVar

import numpy as np
from tenseal import sealapi

from hemm_torch.backends.native import NativeBackend, NativeKeys
from hemm_torch.backends.protocol import Ciphertext, KeyRequest, Secret
from hemm_torch.backends.seal.backend import SealKeys
from hemm_torch.backends.seal.bridge import SealBridge
from hemm_torch.backends.seal.ckks import SealCkks
from hemm_torch.core.counts import Counts
from hemm_torch.core.sparse import Floats
from hemm_torch.core.traits import Traits

# Seconds for one residue that passes through one of SEAL's files.
_CROSSING = 40e-9


class SealNativeBackend(NativeBackend):
    """Keys and ciphertexts take the native form as soon as SEAL has made them, so a server never runs SEAL."""

    name: ClassVar[str] = "tenseal+native"
    traits: ClassVar[Traits] = Traits(
        max_ring_degree=SealCkks.traits.max_ring_degree,
        max_prime_bits=NativeBackend.traits.max_prime_bits,
        hybrid_key_switching=False,
        centred_digits=True,
        hoists_sums=True,
    )

    @cached_property
    def seal(self) -> SealCkks:
        return SealCkks(self.parameters)

    @cached_property
    def _bridge(self) -> SealBridge:
        return SealBridge(self.seal)

    def generate_keys(self, request: KeyRequest) -> tuple[Secret, NativeKeys]:
        secret = sealapi.KeyGenerator(self.seal.context).secret_key()
        return secret, self.keys_for(secret, request)

    def keys_for(self, secret: Secret, request: KeyRequest) -> NativeKeys:
        generator, bridge = sealapi.KeyGenerator(self.seal.context, secret), self._bridge
        public, relinearization = sealapi.PublicKey(), sealapi.RelinKeys()
        generator.create_public_key(public)
        keys = NativeKeys(self.ring.read_public_key(bridge.from_public_key(public)), {})
        if limbs := request.relinearization:
            generator.create_relin_keys(relinearization)
            digits = bridge.from_switch_key(relinearization.key(2), limbs)
            keys.switching[None] = self.ring.read_switch_key(digits, None, limbs)
        # One at a time, as each of SEAL's keys spans the whole chain.
        for step, limbs in sorted(request.rotations.items()):
            element, galois = self.seal.galois_element(step), sealapi.GaloisKeys()
            generator.create_galois_keys([element], galois)
            digits = bridge.from_switch_key(galois.key(element), limbs, element)
            keys.switching[step] = self.ring.read_switch_key(digits, step, limbs)
        return keys

    def encrypt(self, secret: Secret, slots: Floats, scale: float, limbs: int) -> list[Ciphertext]:
        return self._adopted(self.seal.encrypt(secret, slots, scale, limbs), limbs)

    def encrypt_public(self, keys: NativeKeys, slots: Floats, scale: float, limbs: int) -> list[Ciphertext]:
        public = SealKeys(self._bridge.to_public_key(self.ring.write_public_key(keys.public)), None, None)
        return self._adopted(self.seal.encrypt_public(public, slots, scale, limbs), limbs)

    def decrypt(self, secret: Secret, xs: Sequence[Ciphertext], scale: float) -> Floats:
        runs = (
            self._bridge.to_ciphertexts(self.write_ciphertexts(list(run)), limbs)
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
        """The native kernels cannot expand SEAL's seeds."""
        return super()._sample_size(primes, seeded=False)

    def _adopted(self, xs: Sequence[Ciphertext], limbs: int) -> list[Ciphertext]:
        return self.read_ciphertexts(self._bridge.from_ciphertexts(xs), limbs)
