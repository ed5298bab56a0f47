"""Fitting a series, and evaluating it on ciphertexts."""

import numpy as np
import pytest
import torch
from numpy.polynomial import chebyshev

from hemm_torch.approx.series import Series
from hemm_torch.backends.constants import Constants
from hemm_torch.kernels.polynomial import ScaledSeries
from hemm_torch.layouts.tiling import Tiling
from tests.support import general_client


def test_a_polynomial_is_fitted_exactly():
    series, x = Series.fit(lambda x: 2 * x**3 - x + 5, -1, 7, 31), torch.linspace(-9, 9, 19).double()
    assert series.degree == 3
    torch.testing.assert_close(series(x), 2 * x**3 - x + 5)


@pytest.mark.parametrize("density", [1, 0.3])
@pytest.mark.parametrize("degree", [*range(1, 18), 31, 32, 45, 63, 127, 255])
def test_least_depth_and_clean_padding(degree, density):
    random = np.random.default_rng(degree)
    coefficients = np.r_[random.normal(size=degree) * (random.random(degree) < density), 0.37]
    evaluator = general_client("simulate", depth=8).public_keys.evaluator
    simulator, tiling = evaluator.backend, Tiling(512, 2, 100)
    rows = random.uniform(10, 14, (2, 100))
    scaled = ScaledSeries(Series(coefficients, 10, 14), input_unit=2, output_unit=4)

    before = simulator.counts.multiplications
    y = scaled.run(evaluator, evaluator.encrypt(tiling.pack(rows / 2), 8), tiling, Constants())
    assert 8 - y.level == scaled.depth == degree.bit_length()
    assert simulator.counts.multiplications - before <= 2 * np.sqrt(degree) + 2 * np.log2(degree)
    slots = simulator.decrypt(None, y.items, evaluator.parameters.scales[y.level])
    np.testing.assert_allclose(4 * slots, tiling.pack(chebyshev.chebval((rows - 12) / 2, coefficients)), atol=1e-4)


def test_a_reciprocal_is_interpolated_with_the_least_relative_error():
    series, x = Series.interpolate(torch.reciprocal, 1, 1000, 63), torch.linspace(1, 1000, 9999).double()
    assert (series(x) * x - 1).abs().max() == pytest.approx(1 / np.cosh(64 * np.arccosh(1001 / 999)))
