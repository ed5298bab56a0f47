"""CKKS on OpenFHE."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from hemm_torch.backends.openfhe.backend import OpenFheBackend, whole
from hemm_torch.backends.openfhe.bootstrapping import bootstrapped, set_up, uniform_pair
from hemm_torch.backends.openfhe.context import derives_the_special_primes, make_context
from hemm_torch.backends.openfhe.keys import OpenFheKeys
from hemm_torch.backends.openfhe.library import library, refusing
from hemm_torch.backends.openfhe.recipe import SCALE_BITS, Recipe, follows_the_recipe, recipe_of
from hemm_torch.backends.protocol import Ciphertext, KeyRequest, Plaintext, Secret
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Floats
from hemm_torch.core.traits import Traits

_LEAST_SCALE_BITS = 1


class OpenFheCkks(OpenFheBackend):
    traits: ClassVar[Traits] = replace(
        OpenFheBackend.traits,
        bootstrapping=OpenFheBackend.name,
        own_rule=lambda parameters: derives_the_special_primes(parameters) and follows_the_recipe(parameters),
    )

    def generate_keys(self, request: KeyRequest) -> tuple[Secret, OpenFheKeys]:
        if not self._recipe:
            return super().generate_keys(request)
        if not set(self._recipe.steps) <= set(request.rotations) or max(request.rotations) > self.parameters.slots:
            raise HemmError("The spec asks for other keys than bootstrapping takes. Convert the model again.")
        secret, public = uniform_pair(self.context, self._context_for(None))
        return secret, OpenFheKeys.of_pair(self.context, secret, public, request, self._recipe.period)

    def bootstrap(self, keys: OpenFheKeys, x: Ciphertext) -> Ciphertext:
        """From two limbs to one above the exit level, at about OpenFHE's own scale."""
        assert self._recipe
        return self._rescaled(bootstrapped(self.context, self._recipe, keys, x))

    def add_scalar(self, pairs: Sequence[tuple[Ciphertext, float]]) -> list[Ciphertext]:
        return [self.context.EvalAdd(x, whole(scalar) / 2**self._own_scale_bits) for x, scalar in pairs]

    @cached_property
    def _recipe(self) -> Recipe | None:
        return recipe_of(self.parameters)

    @property
    def _own_scale_bits(self) -> int:
        """OpenFHE insists on a scale of its own, which is divided out of every value. Only bootstrapping uses it."""
        return SCALE_BITS if self._recipe else _LEAST_SCALE_BITS

    def _make_context(self) -> Any:
        if not self._recipe:
            return self._context_for(None)
        context = self._context_for(self._recipe.period)
        set_up(context, self._recipe)
        return context

    def _context_for(self, period: int | None) -> Any:
        openfhe = library()
        settings = openfhe.CCParamsCKKSRNS()
        settings.SetScalingTechnique(openfhe.FIXEDMANUAL)
        # For real data, decryption would weigh the noise against that scale, and always refuse.
        settings.SetCKKSDataType(openfhe.COMPLEX)
        return make_context(self.parameters, settings, self._own_scale_bits, period)

    @refusing("encode these values", "Calibrate on wider inputs.")
    def _plaintext(self, values: Floats, limbs: int) -> Plaintext:
        if not np.isfinite(values).all():
            raise HemmError("OpenFHE cannot encode these values. They must be finite.")
        dropped = len(self.parameters.chain) - limbs
        encode = partial(self.context.MakeCKKSPackedPlaintext, level=dropped, slots=self.parameters.slots)
        try:
            return encode(values / 2.0**self._own_scale_bits)
        except RuntimeError as error:
            if "too small" not in str(error):
                raise
            # It refuses values whose coefficients all round to zero.
            return encode(np.zeros_like(values))

    def _decrypted(self, secret: Secret, x: Ciphertext) -> Floats:
        return np.asarray(self.context.Decrypt(secret, x).GetRealPackedValueArray() * 2.0**self._own_scale_bits)

    @refusing("rescale", "Make keys for a greater depth.")
    def _rescaled(self, x: Ciphertext) -> Ciphertext:
        return self._unscaled(self.context.Rescale(x))

    def _sum_of_rotations(self, terms: Sequence[tuple[Ciphertext, int]]) -> Ciphertext:
        """The terms are added before the division by the special primes, which they share."""
        context = self.context
        if len(terms) == 1:
            return super()._sum_of_rotations(terms)
        extended = (
            context.EvalFastRotationExt(x, step, context.EvalFastRotationPrecompute(x), addFirst=True)
            for x, step in terms
        )
        return context.KeySwitchDown(self._sum(extended))
