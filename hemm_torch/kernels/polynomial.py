"""A Chebyshev series on ciphertexts, at the least depth, by Paterson and Stockmeyer's method."""

from dataclasses import dataclass

import numpy as np

from hemm_torch.approx.series import Series
from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator, is_whole
from hemm_torch.core.sparse import Floats
from hemm_torch.layouts.tiling import Tiling

# Each ciphertext in flight keeps about twice the root of the degree in powers.
_CIPHERTEXTS_AT_ONCE = 8


@dataclass(frozen=True, eq=False)
class ScaledSeries:
    """A series from slots that hold `x / input_unit` to slots that hold `series(x) / output_unit`."""

    series: Series
    input_unit: float
    output_unit: float

    @property
    def depth(self) -> int:
        """⌈log₂(degree + 1)⌉, or ⌈log₂ degree⌉ with a whole leading coefficient; one more to normalize the input."""
        degree = self.series.degree
        whole_lead = is_whole(float(self.series.coefficients[-1]) / self.output_unit)
        return (degree - whole_lead).bit_length() + (not is_whole(self._stretch))

    @property
    def _stretch(self) -> float:
        return self.input_unit / self.series.radius

    def run(self, evaluator: Evaluator, x: Ciphertexts, tiling: Tiling, constants: Constants) -> Ciphertexts:
        series, ones = self.series, np.ones((1, tiling.features))
        level = evaluator.level_after(x.level, self.depth)
        x = evaluator.weighted_sum([(x, self._stretch)], x.level - (not is_whole(self._stretch)))
        x = tiling.add_constant(evaluator, x, -series.centre / series.radius * ones, constants.within("centre"))
        # The series is shifted to vanish at zero, where the padding is, and its value there is added back under a mask.
        coefficients = np.r_[series.coefficients[0] - series.at_centre, series.coefficients[1:]] / self.output_unit
        shifted = evaluate_series(evaluator, x, coefficients, level)
        return tiling.add_constant(evaluator, shifted, series.at_centre / self.output_unit * ones, constants)


def evaluate_series(evaluator: Evaluator, x: Ciphertexts, coefficients: Floats, level: int) -> Ciphertexts:
    """`Σ coefficients[k] · T_k(x)` at `level`."""
    powers = (_Powers(evaluator, part, len(coefficients) - 1) for part in x.split(_CIPHERTEXTS_AT_ONCE))
    return Ciphertexts.join([part.evaluate(coefficients, level) for part in powers])


def doubled_angle(evaluator: Evaluator, x: Ciphertexts) -> Ciphertexts:
    """`2x² - 1`. Doubling after the product would double the noise of its rescale."""
    return evaluator.add_scalars(evaluator.multiply([(evaluator.add(x, x), x)]), -1.0)


class _Powers:
    """The Chebyshev polynomials of `x`, each made once, when first needed."""

    def __init__(self, evaluator: Evaluator, x: Ciphertexts, degree: int) -> None:
        self._evaluator = evaluator
        self._top = x.level
        self._babies = 2 ** ((degree.bit_length() + 1) // 2)
        self._known = {(1, x.level): x}

    def evaluate(self, coefficients: Floats, level: int) -> Ciphertexts:
        """Peels off `quotient · T_n` until a weighted sum of powers is left. The products share a relinearization."""
        evaluator, rest = self._evaluator, coefficients.copy()
        products, terms = [], []
        for degree in range(len(rest) - 1, 0, -1):
            if rest[degree] == 0:
                continue
            giant = 1 << degree.bit_length() - 1
            if degree == giant or (degree < self._babies and self._level(degree) > level):
                terms.append((self._power(degree), float(rest[degree])))
                continue
            # T_(n+k) = 2·T_k·T_n - T_(n-k)
            upper = rest[giant + 1 : degree + 1].copy()
            products.append((self.evaluate(np.r_[rest[giant], 2 * upper], level + 1), self._power(giant, level + 1)))
            rest[giant - len(upper) : giant] -= upper[::-1]
            rest[giant:] = 0
        if products:
            terms.append((evaluator.multiply(products), 1.0))
        total = evaluator.weighted_sum(terms or [(self._power(1), 0.0)], level)
        return evaluator.add_scalars(total, float(rest[0]))

    def _level(self, degree: int) -> int:
        return self._top - (degree - 1).bit_length()

    def _power(self, degree: int, level: int | None = None) -> Ciphertexts:
        level = self._level(degree) if level is None else level
        if (degree, level) not in self._known:
            own_level = level == self._level(degree)
            self._known[degree, level] = (
                self._make(degree) if own_level else self._evaluator.lower(self._power(degree), level)
            )
        return self._known[degree, level]

    def _make(self, degree: int) -> Ciphertexts:
        evaluator, level = self._evaluator, self._level(degree)
        larger = 1 << (degree - 1).bit_length() - 1
        smaller = degree - larger
        if larger == smaller:
            return doubled_angle(evaluator, self._power(larger))
        product = evaluator.multiply([(self._power(larger), self._power(smaller, level + 1))])
        return evaluator.weighted_sum([(product, 2.0), (self._power(larger - smaller), -1.0)], level)
