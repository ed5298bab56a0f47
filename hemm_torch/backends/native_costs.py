"""The time and size model of the native kernels."""

from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.core import BootstrapParameters, Counts, Parameters

# Seconds for one residue on two AVX2 cores.
_NTT_STAGE = 0.16e-9
_STREAMED_PRODUCT = 0.4e-9
_SCALAR_PRODUCT = 0.12e-9
_SAMPLE = 2e-9
_EMBEDDING = 5e-9
_PLAIN_NTT_STAGE = 0.5e-9
_PLAIN_PRODUCT = 2e-9

# Above this degree the terms are fetched ahead. The factor is fitted to whole networks on two AVX-512 cores.
_CACHED_DEGREE, _FETCHED_AHEAD = 16384, 0.86

_SEED_BYTES = 32


class NativeCosts:
    parameters: Parameters

    def seconds(self, counts: Counts, limbs: int) -> float:
        parameters = self.parameters
        ntt = _NTT_STAGE * (parameters.ring_degree.bit_length() - 1)
        special, digits = len(parameters.special_for(limbs)), list(map(len, parameters.digits(limbs)))
        extended = limbs + special
        conversions = sum(width * (extended - width) for width in digits if width > 1)
        decomposition = len(digits) * extended * ntt + conversions * _SCALAR_PRODUCT
        key_product = 2 * (len(digits) + 1) * extended * _STREAMED_PRODUCT
        division = 2 * (extended * (ntt + _STREAMED_PRODUCT) + (special > 1) * special * limbs * _SCALAR_PRODUCT)
        per_residue = (
            counts.rotations * key_product
            + counts.decompositions * decomposition
            + counts.divisions * division
            + counts.relinearizations * (decomposition + key_product + division)
            + counts.multiplications * 4 * limbs * _STREAMED_PRODUCT
            + (counts.plain_multiplications - counts.scalar_multiplications) * 2 * limbs * _STREAMED_PRODUCT
            + counts.scalar_multiplications * 2 * limbs * _SCALAR_PRODUCT
            + counts.additions * 2 * limbs * _STREAMED_PRODUCT
            + counts.rescales * 2 * limbs * (ntt + 2 * _STREAMED_PRODUCT)
            + (counts.encodings + counts.decryptions) * (_EMBEDDING + limbs * (ntt + _STREAMED_PRODUCT))
            + counts.encryptions * (_EMBEDDING + _SAMPLE + limbs * (ntt + _SAMPLE + 2 * _STREAMED_PRODUCT))
        )
        return per_residue * parameters.ring_degree * (_FETCHED_AHEAD if parameters.ring_degree > _CACHED_DEGREE else 1)

    def ciphertext_size(self, limbs: int, *, fresh: bool) -> int:
        return self._sample_size(self.parameters.chain[:limbs], seeded=fresh)

    def key_size(self, request: KeyRequest) -> int:
        chain, special = self.parameters.chain, self.parameters.special
        raising = isinstance(self.parameters, BootstrapParameters)
        switch_keys = [
            len(self.parameters.digits(limbs)) * self._sample_size(self.parameters.key_primes(limbs), seeded=True)
            for limbs in (request.relinearization, *request.rotations.values(), raising * len(chain))
        ]
        on_two_primes = raising + sum(1 + rank for rank in request.module_ranks)
        switch_keys.append(on_two_primes * self._sample_size(chain[:1] + special[:1], seeded=True))
        return self._sample_size(chain + special, seeded=True) + sum(switch_keys)

    def _sample_size(self, primes: tuple[int, ...], *, seeded: bool) -> int:
        part = self.parameters.ring_degree // 8 * sum(prime.bit_length() for prime in primes)
        return 1 + part + (_SEED_BYTES if seeded else part)


class NativeBfvCosts(NativeCosts):
    def seconds(self, counts: Counts, limbs: int) -> float:
        """Adds to the costs of CKKS what a product does modulo the auxiliary primes, and the work on plaintexts."""
        stages = self.parameters.ring_degree.bit_length() - 1
        # One polynomial goes to as many other primes as it has.
        conversion = 2 * limbs * (_NTT_STAGE * stages + _STREAMED_PRODUCT) + limbs * (limbs + 2) * _SCALAR_PRODUCT
        plaintexts = counts.encodings + counts.encryptions + counts.decryptions
        per_residue = (
            # A term takes five conversions, or none if other terms have its factors too.
            counts.multiplications * (3 * conversion + 4 * limbs * _STREAMED_PRODUCT)
            + counts.relinearizations * 3 * conversion
            + plaintexts * (_PLAIN_NTT_STAGE * stages - _EMBEDDING)
            + (counts.encryptions + counts.decryptions * limbs) * _PLAIN_PRODUCT
        )
        return super().seconds(counts, limbs) + per_residue * self.parameters.ring_degree
