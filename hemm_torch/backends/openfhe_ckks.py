"""CKKS on OpenFHE."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hemm_torch.backends.openfhe import OpenFheBackend, whole
from hemm_torch.backends.openfhe_context import make_context
from hemm_torch.backends.openfhe_library import library, refusing
from hemm_torch.backends.protocol import Ciphertext, Plaintext, Secret
from hemm_torch.backends.sparse import Floats
from hemm_torch.errors import HemmError

# OpenFHE insists on a scale of its own. It gets the least that it takes, which is divided out of every value.
_OWN_SCALE_BITS = 1
_OWN_SCALE = 2**_OWN_SCALE_BITS


class OpenFheCkks(OpenFheBackend):
    def add_scalar(self, pairs: Sequence[tuple[Ciphertext, float]]) -> list[Ciphertext]:
        return [self.context.EvalAdd(x, whole(scalar) / _OWN_SCALE) for x, scalar in pairs]

    def _make_context(self) -> Any:
        openfhe = library()
        settings = openfhe.CCParamsCKKSRNS()
        settings.SetScalingTechnique(openfhe.FIXEDMANUAL)
        # For real data, decryption would weigh the noise against that scale, and always refuse.
        settings.SetCKKSDataType(openfhe.COMPLEX)
        return make_context(self.parameters, settings, _OWN_SCALE_BITS)

    @refusing("encode these values", "Calibrate on wider inputs.")
    def _plaintext(self, values: Floats, limbs: int) -> Plaintext:
        if not np.isfinite(values).all():
            raise HemmError("OpenFHE cannot encode these values. They must be finite.")
        encode, dropped = self.context.MakeCKKSPackedPlaintext, len(self.parameters.chain) - limbs
        try:
            return encode(values / _OWN_SCALE, level=dropped)
        except RuntimeError as error:
            if "too small" not in str(error):
                raise
            # It refuses values whose coefficients all round to zero.
            return encode(np.zeros_like(values), level=dropped)

    def _decrypted(self, secret: Secret, x: Ciphertext) -> Floats:
        return np.asarray(self.context.Decrypt(secret, x).GetRealPackedValueArray() * _OWN_SCALE)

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
