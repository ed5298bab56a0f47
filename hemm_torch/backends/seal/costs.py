"""The time and size model of SEAL as Python calls it."""

from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.core import Counts, Parameters

# Seconds for one residue. SEAL holds the GIL, so it uses one core.
_NTT_STAGE = 1e-9
_PRODUCT = 2e-9
_SUM = 2e-9
_SAMPLE = 35e-9
_EMBEDDING = 45e-9
"""This includes the conversion between a NumPy array and a list."""
_BATCHING = 20e-9

_CALL_SECONDS = 5e-6

# SEAL stores 64-bit words, and its compression leaves part of their unused bits.
_WASTED_BITS = 8


class SealCosts:
    parameters: Parameters

    def seconds(self, counts: Counts, limbs: int) -> float:
        degree = self.parameters.ring_degree
        ntt = _NTT_STAGE * (degree.bit_length() - 1)
        # Nothing is hoisted, so every rotation pays for its own decomposition and division.
        key_switch = (limbs + 1) * ((limbs + 2) * ntt + 2 * (limbs + 2) * _PRODUCT)
        rescale = 2 * limbs * (ntt + 2 * _PRODUCT)
        encoding = _EMBEDDING + limbs * (ntt + _PRODUCT)
        per_residue = (
            (counts.rotations + counts.relinearizations) * key_switch
            + (counts.rescales + counts.relinearizations) * rescale
            + counts.multiplications * limbs * (4 * _PRODUCT + 6 * _SUM)
            + counts.plain_multiplications * limbs * (2 * _PRODUCT + 3 * _SUM)
            + counts.encodings * encoding
            + counts.encryptions * (encoding + _SAMPLE + limbs * (ntt + _SAMPLE))
            + counts.decryptions * (encoding + limbs * (limbs + 4) * _PRODUCT)
        )
        return per_residue * degree + _CALL_SECONDS * sum(counts.values())

    def ciphertext_size(self, limbs: int, *, fresh: bool) -> int:
        """SEAL cannot compute on a seeded ciphertext, so none is made, and a fresh one is as large as any other."""
        return self._compressed_size(self.parameters.chain[:limbs])

    def key_size(self, request: KeyRequest) -> int:
        """Every key spans the whole chain of primes, however few limbs it was requested for."""
        chain = self.parameters.chain
        switch_keys = len(request.rotations) + (request.relinearization > 0)
        return (1 + switch_keys * len(chain)) * self._compressed_size(chain + self.parameters.special)

    def _compressed_size(self, primes: tuple[int, ...]) -> int:
        return self.parameters.ring_degree // 4 * sum(min(prime.bit_length() + _WASTED_BITS, 64) for prime in primes)


class SealBfvCosts(SealCosts):
    def seconds(self, counts: Counts, limbs: int) -> float:
        degree = self.parameters.ring_degree
        ntt = _NTT_STAGE * (degree.bit_length() - 1)
        key_switch = (limbs + 1) * ((limbs + 2) * ntt + 2 * (limbs + 2) * _PRODUCT)
        # Four polynomials go to a second basis and three come back.
        product = 7 * (2 * limbs + 1) * (ntt + (limbs + 6) * _PRODUCT)
        encoding = _BATCHING + ntt
        per_residue = (
            (counts.rotations + counts.relinearizations) * key_switch
            + (counts.rescales + counts.relinearizations) * 2 * limbs * _PRODUCT
            + counts.multiplications * product
            + counts.plain_multiplications * limbs * (2 * _PRODUCT + 3 * _SUM)
            # A plaintext product has a share in the transforms of its operand and its sum.
            + (counts.plain_multiplications - counts.scalar_multiplications) * limbs * ntt
            + counts.encodings * (encoding + limbs * ntt)
            + counts.encryptions * (encoding + _SAMPLE + limbs * (2 * ntt + _SAMPLE))
            + counts.decryptions * (encoding + limbs * (4 * ntt + (limbs + 12) * _PRODUCT))
        )
        return per_residue * degree + _CALL_SECONDS * sum(counts.values())
