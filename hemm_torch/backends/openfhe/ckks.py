"""CKKS on OpenFHE, with OpenFHE's own bootstrapping under a uniform secret.

Bootstrapping needs a context for an encapsulated sparse secret, because OpenFHE's series for a uniform secret is too
deep for a secure ring.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, ClassVar

import numpy as np

from hemm_torch.backends.openfhe.backend import OTHER_KEYS, OpenFheBackend, whole
from hemm_torch.backends.openfhe.context import derives_the_special_primes, make_context
from hemm_torch.backends.openfhe.keys import OpenFheKeys, split_at_tag
from hemm_torch.backends.openfhe.library import library, refusing
from hemm_torch.backends.openfhe.recipe import (
    BABY_STEPS,
    NOMINAL_BITS,
    SCALE_BITS,
    Recipe,
    follows_the_recipe,
    recipe_of,
)
from hemm_torch.backends.protocol import Ciphertext, KeyRequest, Plaintext, Secret
from hemm_torch.core import Floats, HemmError, Traits
from hemm_torch.core.randomness import normal_noise

_LEAST_SCALE_BITS = 1
# The median magnitude of a Gaussian, in standard deviations.
_MEDIAN_DEVIATIONS = 0.6745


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
        return OpenFheKeys.generate(self.context, request, self._uniform_pair(), self._recipe.period)

    @refusing("bootstrap this ciphertext", OTHER_KEYS)
    def bootstrap(self, keys: OpenFheKeys, x: Ciphertext) -> Ciphertext:
        """Takes a ciphertext of two limbs to one level above the exit level, at about OpenFHE's own scale."""
        assert self._recipe
        context, slots, x = self.context, x.GetSlots(), x.Clone()
        x.SetSlots(self._recipe.period)
        with keys.lent(context):
            _encode_transforms(context, self._recipe)
            result = context.EvalBootstrap(x)
        result.SetSlots(slots)
        return self._rescaled(result)

    def add_scalar(self, pairs: Sequence[tuple[Ciphertext, float]]) -> list[Ciphertext]:
        return [self.context.EvalAdd(x, whole(scalar) / 2**self._own_scale_bits) for x, scalar in pairs]

    @cached_property
    def _recipe(self) -> Recipe | None:
        return recipe_of(self.parameters)

    @property
    def _own_scale_bits(self) -> int:
        """The bits of OpenFHE's own mandatory scale, which we divide out of values. Only bootstrapping uses it."""
        return SCALE_BITS if self._recipe else _LEAST_SCALE_BITS

    def _make_context(self) -> Any:
        if not self._recipe:
            return self._context_for(None)
        context = self._context_for(self._recipe.period)
        _set_up_bootstrapping(context, self._recipe)
        return context

    def _uniform_pair(self) -> tuple[Secret, Any]:
        """Makes a secret and a public key in a context for uniform secrets, and moves them over to this context.

        This context's own secret would have only 192 coefficients that are not zero, which the security table excludes.
        """
        openfhe, own, uniform = library(), self.context.KeyGen(), self._context_for(None).KeyGen()
        secret = split_at_tag(own.secretKey)[0] + split_at_tag(uniform.secretKey)[1]
        public = split_at_tag(own.publicKey)[0] + split_at_tag(uniform.publicKey)[1]
        return (
            openfhe.DeserializePrivateKeyString(secret, openfhe.BINARY),
            openfhe.DeserializePublicKeyString(public, openfhe.BINARY),
        )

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
        """Adds noise as large as the ciphertext's own, as OpenFHE does for real data but not for complex.

        The imaginary parts hold nothing but that noise. Their median leaves an outlier's out.
        """
        slots = np.array(self.context.Decrypt(secret, x).GetCKKSPackedValue()) * 2.0**self._own_scale_bits
        return np.asarray(slots.real + np.median(np.abs(slots.imag)) / _MEDIAN_DEVIATIONS * normal_noise(len(slots)))

    @refusing("rescale", "Make keys for a greater depth.")
    def _rescaled(self, x: Ciphertext) -> Ciphertext:
        return self._unscaled(self.context.Rescale(x))

    def _sum_of_rotations(self, terms: Sequence[tuple[Ciphertext, int]]) -> Ciphertext:
        """Adds the rotated terms before dividing by the special primes, so that they share one division."""
        context = self.context
        if len(terms) == 1:
            return super()._sum_of_rotations(terms)
        extended = (
            context.EvalFastRotationExt(x, step, context.EvalFastRotationPrecompute(x), addFirst=True)
            for x, step in terms
        )
        return context.KeySwitchDown(self._sum(extended))


@cache
def _set_up_bootstrapping(context: Any, recipe: Recipe) -> None:
    """Runs only once for each context: backends share contexts, and a second setup would discard their plaintexts."""
    openfhe = library()
    context.Enable(openfhe.ADVANCEDSHE)
    context.Enable(openfhe.FHE)
    shrinkage = NOMINAL_BITS + recipe.ratio_bits
    context.EvalBootstrapSetup([recipe.stages] * 2, [BABY_STEPS] * 2, recipe.period, shrinkage, precompute=False)


@cache
def _encode_transforms(context: Any, recipe: Recipe) -> None:
    """Encodes the matrices of bootstrapping. This waits for the first bootstrap, since a client never needs them."""
    context.EvalBootstrapPrecompute(recipe.period)
