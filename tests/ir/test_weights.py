"""Linear maps agree with PyTorch, whether they are applied, looked up or written out."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from hemm_torch.core.sparse import Matrix
from hemm_torch.ir.convolution import Convolution
from hemm_torch.ir.weights import Dense, Sparse


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([0, 0.01, 0.2, 1]), st.sampled_from(["f", "d"]))
def test_a_listed_matrix_keeps_the_precision_of_its_input(height, width, density, dtype):
    random = np.random.default_rng(height * width)
    dense = random.normal(size=(height, width)) * (random.random((height, width)) < density)
    x = random.normal(size=(3, width)).astype(dtype)
    y = Matrix.from_dense(dense).without_zeros().apply(x)
    assert y.dtype == x.dtype
    np.testing.assert_allclose(y, x @ dense.T, atol=100 * np.finfo(dtype).eps)


@st.composite
def convolutions(draw):
    """Returns a convolution, and PyTorch's own as a function of `(rows, features)` doubles."""
    dims, groups, transposed = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.booleans())

    def each(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * dims))

    kernel, pixels, stride, padding, dilation = each(1, 3), each(3, 5), each(1, 2), each(0, 1), each(1, 2)
    source = (groups * draw(st.integers(1, 2)), *pixels)
    filters = source[0] if transposed else groups * draw(st.integers(1, 3))
    weight = torch.randn(filters, 2 if transposed else source[0] // groups, *kernel)
    function = getattr(F, f"conv{'_transpose' * transposed}{dims}d")
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    try:
        target = function(torch.zeros(1, *source), weight, **options).shape[1:]
    except RuntimeError:
        target = ()
    assume(target and target.numel())

    def expected(x):
        return function(torch.from_numpy(x).reshape(-1, *source), weight.double(), **options).flatten(1).numpy()

    return Convolution(weight, source, tuple(target), stride, padding, dilation, groups, transposed), expected


def assert_is_the_map(weights, expected):
    x = torch.randn(3, weights.shape[1], dtype=torch.float64).numpy()
    for result in (weights.apply(x), x @ weights.dense().T, weights.matrix.apply(x)):
        np.testing.assert_allclose(result, expected(x), atol=1e-10)
    assert weights.entries == len(weights.matrix.values)


@given(convolutions())
def test_a_convolution_matches_pytorch(case):
    assert_is_the_map(*case)


@given(convolutions())
def test_a_layer_stays_implicit_between_maps_that_pick_and_scale(case):
    layer, expected = case
    before, after = (torch.randperm(size).numpy() for size in layer.shape[::-1])
    gains = torch.randn(len(after), dtype=torch.float64).numpy()
    picks = [Sparse(Matrix.selection(order, len(order))) for order in (before, after)]
    composed = Sparse(Matrix.diagonal(gains)).after(picks[1].after(layer.after(picks[0]))).scaled(0.5)
    assert composed.implicit is not None
    assert_is_the_map(composed, lambda x: 0.5 * gains * expected(np.ascontiguousarray(x[:, before]))[:, after])


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans())
def test_a_dense_layer_over_groups(outputs, inputs, count, transposed, overlaps):
    weight, width = torch.randn(inputs, outputs).T if transposed else torch.randn(outputs, inputs), count * inputs
    groups = (torch.randint(width, (width,)) if overlaps else torch.randperm(width)).reshape(count, inputs).numpy()
    grouped, x = Dense(weight).over_groups(groups, width), torch.randn(2, width, dtype=torch.float64).numpy()
    expected = (x[:, groups] @ weight.double().numpy().T).reshape(2, -1)
    for result in (grouped.apply(x), x @ grouped.dense().T):
        np.testing.assert_allclose(result, expected, atol=1e-10)
