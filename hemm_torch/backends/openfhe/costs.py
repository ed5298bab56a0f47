"""The time and size model of OpenFHE as Python calls it."""

from dataclasses import replace

from hemm_torch.backends.openfhe.recipe import raising_primes, recipe_of
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.core import Counts, Parameters

# Seconds for one residue on two cores.
_NTT_STAGE = 0.9e-9
_PRODUCT = 2e-9
_SUM = 0.9e-9
_CONVERSION = 0.5e-9
_SAMPLE = 50e-9
_EMBEDDING = 25e-9
_INTERPOLATION = 110e-9
"""Decryption joins the residues as big integers, unless there is only one."""

_CALL_SECONDS = 8e-6

_HEADER_BYTES = 1000


class OpenFheCosts:
    parameters: Parameters

    def seconds(self, counts: Counts, limbs: int) -> float:
        parameters = self.parameters
        ntt = _NTT_STAGE * (parameters.ring_degree.bit_length() - 1)
        special, digits = len(parameters.special), len(parameters.digits(limbs))
        extended = limbs + special
        decomposition = digits * (extended * ntt + limbs * special * _CONVERSION)
        key_product = 2 * (digits + 1) * extended * _PRODUCT
        division = 2 * (extended * ntt + limbs * (special * _CONVERSION + _PRODUCT))
        rescale = 2 * limbs * (ntt + _PRODUCT)
        encoding = _EMBEDDING + limbs * (ntt + 2 * _PRODUCT)
        per_residue = (
            counts.rotations * key_product
            + counts.decompositions * decomposition
            + counts.divisions * division
            + counts.relinearizations * (decomposition + key_product + division + rescale)
            + counts.rescales * rescale
            + counts.multiplications * limbs * (4 * _PRODUCT + 5 * _SUM)
            + (counts.plain_multiplications - counts.scalar_multiplications) * 2 * limbs * (_PRODUCT + _SUM)
            + counts.scalar_multiplications * 5 * limbs * _SUM
            + counts.encodings * encoding
            + counts.encryptions * (encoding + _SAMPLE + limbs * (ntt + _SAMPLE))
            + counts.decryptions * (encoding + (limbs > 1) * limbs * _INTERPOLATION)
        )
        return per_residue * parameters.ring_degree + _CALL_SECONDS * sum(counts.values())

    def ciphertext_size(self, limbs: int, *, fresh: bool) -> int:
        """OpenFHE has no seeded form, so a fresh ciphertext is as large as any other."""
        return _HEADER_BYTES + self._pair_size(limbs)

    def key_size(self, request: KeyRequest) -> int:
        """Every key spans the whole chain of primes, however few limbs it was requested for."""
        limbs, special = len(self.parameters.chain), len(self.parameters.special)
        # Bootstrapping has a small key to its sparse secret, and one back.
        recipe = recipe_of(self.parameters)
        keys = len(request.rotations) + (request.relinearization > 0) + (recipe is not None)
        pairs = keys * len(self.parameters.digits(limbs)) * (limbs + special)
        raising = len(raising_primes(self.parameters)) if recipe else 0
        return self.ciphertext_size(limbs, fresh=True) + self._pair_size(pairs + raising)

    def _pair_size(self, limbs: int) -> int:
        return 2 * 8 * limbs * self.parameters.ring_degree


class OpenFheExactCosts(OpenFheCosts):
    def seconds(self, counts: Counts, limbs: int) -> float:
        """Differs from CKKS in that rotations in a sum share no division, and decryption needs no big integers."""
        decryptions = Counts(encodings=counts.decryptions, rescales=counts.decryptions)
        return super().seconds(replace(counts, divisions=counts.rotations, decryptions=0) + decryptions, limbs)


class OpenFheBfvCosts(OpenFheExactCosts):
    def seconds(self, counts: Counts, limbs: int) -> float:
        """Adds the cost of BFV's product, which converts four polynomials to a second basis and three back."""
        degree = self.parameters.ring_degree
        product = 7 * 2 * limbs * (_NTT_STAGE * (degree.bit_length() - 1) + limbs * _CONVERSION)
        return super().seconds(replace(counts, rescales=0), limbs) + counts.multiplications * product * degree
