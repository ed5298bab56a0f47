"""The simulator for the exact schemes: arithmetic modulo the plaintext modulus, without noise."""

from collections.abc import Iterable
from functools import reduce
from typing import ClassVar

import numpy as np

from hemm_torch.backends.openfhe.costs import OpenFheExactCosts
from hemm_torch.backends.openfhe.exact import OpenFheBgv
from hemm_torch.backends.seal.bfv import SealBfv
from hemm_torch.backends.seal.costs import SealBfvCosts
from hemm_torch.backends.simulate import Simulator, Slots
from hemm_torch.core import ExactParameters, Floats, Traits


class ExactSimulator(Simulator):
    parameters: ExactParameters

    def _encoded(self, values: Floats, limbs: int, deviation: float) -> Slots:
        return Slots(self.parameters.whole_slots(values).astype(np.float64), limbs)

    def _noisy(self, values: Floats, limbs: int, deviation: float) -> Slots:
        return Slots(values, limbs)

    def _scalar(self, number: float) -> float:
        return self.parameters.residue(number)

    def _product(self, left: Floats, right: Floats | float) -> Floats:
        return self.parameters.products(left.astype(np.int64), np.asarray(right, np.int64)).astype(np.float64)

    def _total(self, terms: Iterable[Floats | float]) -> Floats:
        wholes = (np.asarray(term, np.int64) for term in terms)
        return reduce(lambda total, term: self.parameters.centred(total + term), wholes).astype(np.float64)

    def _rescaled(self, values: Floats, limbs: int) -> Slots:
        return Slots(values, self.parameters.limbs_after_rescale(limbs))


class BfvSimulator(SealBfvCosts, ExactSimulator):
    """Simulates BFV with the traits and the costs of the `tenseal` backend, so that both get the same plan."""

    traits: ClassVar[Traits] = SealBfv.traits
    parameters: ExactParameters


class BgvSimulator(OpenFheExactCosts, ExactSimulator):
    """Simulates BGV with the traits and the costs of the `openfhe` backend, so that both get the same plan."""

    traits: ClassVar[Traits] = OpenFheBgv.traits
    parameters: ExactParameters
