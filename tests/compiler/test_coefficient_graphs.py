"""A coefficient algorithm serves the products of a whole model, with the sums between them."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from tests.formats.support import served
from tests.support import assert_converts, assert_matches, in_coefficients

WITH_WEIGHTS = ["blas-mlwe", "blas-shared-a", "blas-precomputed", "blas-transpose"]
W, V, BIAS = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 3 for shape in ((6, 6), (6, 4), (6,)))
MODELS = {
    "residual": lambda x: x @ W + x,
    "factors": lambda x: 0.3 * (x @ W + BIAS) - 1.7 * x,
    "two outputs": lambda x: (x @ W, x @ V),
    "chain": lambda x: (x @ W + x) @ V,
}
NO_CONVERSION = ("chain", "blas-precomputed")


def test_a_residual_at_128_bits():
    w, x = torch.randn(512, 512) / 512**0.5, torch.randn(256, 512)
    model = hemm.convert(lambda x: x @ w + x, x, algorithm="blas-mlwe")
    assert (model.plan.parameters.security, model.plan.steps[0].algorithm) == (128, "blas-mlwe")
    assert in_coefficients(model.spec)
    client = hemm.Client(model.spec)
    assert_matches(client.decrypt(model(client.encrypt(x))), x @ w + x)


@pytest.mark.parametrize(("name", "algorithm"), [x for x in product(MODELS, WITH_WEIGHTS) if x != NO_CONVERSION])
def test_products_and_sums_match_through_files(name, algorithm):
    x = torch.randn(9, 6)
    model = hemm.convert(MODELS[name], x, algorithm=algorithm, security=None)
    assert {step.algorithm for step in model.plan.steps} - {None} == {algorithm}
    assert_matches(served(model, x)[0], MODELS[name](x))
    assert_matches(model.emulate(x), MODELS[name](x))


@pytest.mark.parametrize("algorithm", ["blas-rgsw", "blas-transpose"])
def test_a_product_of_two_inputs_and_a_third_added(algorithm):
    assert_converts(lambda a, b, c: a @ b - c, *torch.randn(3, 5, 5), algorithm=algorithm, batch_dim=None)


@settings(max_examples=15)
@given(st.integers(1, 70), st.integers(1, 9), st.floats(-3, 3).filter(lambda x: abs(x) > 0.01))
def test_a_residual_of_any_shape(rows, features, factor):
    layer = nn.Linear(features, features)
    assert_converts(lambda x: layer(x) + factor * x, torch.randn(rows, features), algorithm="blas-mlwe")


def test_a_missing_conversion_is_named():
    with pytest.raises(hemm.HemmError, match="no conversion leads from the format of add"):
        hemm.convert(MODELS["chain"], torch.randn(9, 6), algorithm="blas-precomputed", security=None)
    with pytest.raises(hemm.HemmError, match=r"'blas-mlwe' algorithm does not apply: .*sigmoid is neither"):
        hemm.convert(lambda x: (x @ W).sigmoid(), torch.randn(99, 6), algorithm="blas-mlwe", security=None)
