"""BFV and BGV on OpenFHE."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from hemm_torch.backends.openfhe.backend import OpenFheBackend
from hemm_torch.backends.openfhe.context import derives_the_special_primes, make_context
from hemm_torch.backends.openfhe.costs import OpenFheBfvCosts, OpenFheExactCosts
from hemm_torch.backends.openfhe.library import library
from hemm_torch.backends.protocol import Ciphertext, Plaintext, Secret
from hemm_torch.core import BgvParameters, ExactParameters, Floats, Integers, Parameters, Traits

# Any that suits the template's ring: the real one is put in afterwards.
_TEMPLATE_PLAIN_MODULUS = 65537


class OpenFheExact(OpenFheExactCosts, OpenFheBackend, ABC):
    parameters: ExactParameters

    def add_scalar(self, pairs: Sequence[tuple[Ciphertext, float]]) -> list[Ciphertext]:
        ones, residue = np.ones(self.parameters.slots), self.parameters.residue
        return self.add_plain([(x, self._plaintext(ones * residue(scalar), self._limbs(x))) for x, scalar in pairs])

    def _exact_context(self, settings: Any) -> Any:
        settings.SetPlaintextModulus(_TEMPLATE_PLAIN_MODULUS)
        return make_context(self.parameters, settings, self.parameters.plain_modulus)

    def _plaintext(self, values: Floats, limbs: int) -> Plaintext:
        dropped = len(self.parameters.chain) - limbs
        return self.context.MakePackedPlaintext(self.parameters.whole_slots(values), level=dropped)

    def _decrypted(self, secret: Secret, x: Ciphertext) -> Floats:
        return self.parameters.first_row(self._both_rows(secret, x))

    def _both_rows(self, secret: Secret, x: Ciphertext) -> Integers:
        return np.asarray(self.context.Decrypt(secret, x).GetPackedValueArray())

    def _factors(self, weights: Floats) -> list[int]:
        return list(map(self.parameters.residue, weights.tolist()))


def _suits_bfv(parameters: Parameters) -> bool:
    # Decryption sums two plaintext residues for each prime in a double, and then rounds.
    return 4 * len(parameters.chain) * parameters.capacity < 2**51 and derives_the_special_primes(parameters)


class OpenFheBfv(OpenFheBfvCosts, OpenFheExact):
    traits: ClassVar[Traits] = replace(OpenFheBackend.traits, scheme="bfv", switches_modulus=False, own_rule=_suits_bfv)
    parameters: ExactParameters

    def _make_context(self) -> Any:
        openfhe = library()
        settings = openfhe.CCParamsBFVRNS()
        # The levelled variant drops primes by its own estimate of the noise, which leaves out sums and plaintexts.
        settings.SetMultiplicationTechnique(openfhe.HPSPOVERQ)
        return self._exact_context(settings)

    def _rescaled(self, x: Ciphertext) -> Ciphertext:
        return x


class OpenFheBgv(OpenFheExact):
    traits: ClassVar[Traits] = replace(OpenFheBackend.traits, scheme="bgv")
    parameters: BgvParameters

    def _make_context(self) -> Any:
        openfhe = library()
        settings = openfhe.CCParamsBGVRNS()
        settings.SetScalingTechnique(openfhe.FIXEDMANUAL)
        return self._exact_context(settings)

    def _both_rows(self, secret: Secret, x: Ciphertext) -> Integers:
        # OpenFHE decrypts by dividing out all primes but the first.
        factor = self.parameters.switching_factor(1, self._limbs(x))
        return self.parameters.products(super()._both_rows(secret, x), factor)

    def _rescaled(self, x: Ciphertext) -> Ciphertext:
        limbs = self._limbs(x)
        kept = self.parameters.limbs_after_rescale(limbs)
        if kept == limbs:
            return x
        # The factor comes first, so that it does not multiply the rounding.
        result = self._weighted_sum([(x, self.parameters.switching_factor(kept, limbs))])
        for _ in range(kept, limbs):
            self.context.ModReduceInPlace(result)
            self._unscaled(result)
        return result
