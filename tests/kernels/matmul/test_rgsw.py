"""RGSW products over MLWE, RLWE and shared-a, on one ring or two. The insecure ring has degree 64."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hemm_torch as hemm
from hemm_torch.kernels.matmul.blas.rgsw import RgswKernel, StructuredProduct
from tests.formats.support import served
from tests.support import assert_matches

widths = st.sampled_from([1, 7, 16, 17, 33, 64, 65, 150])


@settings(max_examples=12)
@given(st.integers(1, 40), widths, widths, st.booleans(), st.sampled_from([1, 3, 4]))
def test_any_formats_rings_and_digits_through_files(n, m, p, halved, digits):
    def variants(problem, ring, limbs):
        left_ring, fits = ring.half if halved else ring, not problem.mirrored and limbs == (3 if digits == 1 else 1)
        return [StructuredProduct(problem, ring, limbs, 0, left_ring, digits)] * fits

    def function(a, b):
        return 1 - 2 * (a @ b)

    example = torch.randn(n, m), torch.randn(m, p)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RgswKernel, "variants", variants)
        model = hemm.convert(function, example, algorithm="blas-rgsw", security=None, batch_dim=None)
    assert len(model.plan.parameters.rings) == 1 + halved
    assert_matches(served(model, *example)[0], function(*example))


@pytest.mark.parametrize(
    ("shape", "precision", "layout"),
    [
        ((40, 100, 40), 9, "MLWE of rank 16 times RGSW over MLWE of rank .*, 2 digits, truncation"),
        ((3, 2100, 3), 10, "shared-a by 2 times RGSW over MLWE"),
        ((8, 8, 8), 18, "MLWE of rank 256 at degree 2048 times RGSW over MLWE"),
    ],
)
def test_at_128_bits(shape, precision, layout):
    a, b = (2 * torch.rand(x, dtype=torch.float64) - 1 for x in (shape[:2], shape[1:]))
    model = hemm.convert(torch.matmul, (a, b), algorithm="blas-rgsw", precision=precision)
    assert model.plan.parameters.security == 128
    assert re.match(layout, model.plan.steps[0].layout)
    assert_matches(served(model, a, b)[0], a @ b, 2.0**-precision)


def test_a_product_well_below_the_ring_degree_takes_it_on_a_stated_link():
    model = hemm.convert(torch.matmul, (torch.randn(640, 640), torch.randn(640, 640)), bandwidth=1e9)
    assert "RGSW over MLWE" in model.plan.steps[0].layout
