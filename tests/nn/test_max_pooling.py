"""Max pooling, maxima and minima."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from hemm_torch.compiler.trace.capture import capture
from tests.support import assert_converts, assert_matches, general_client

CLOSE = 0.011
LAYERS = [
    (hemm.nn.EncMaxPool1d, nn.MaxPool1d(3, 2, 1), (12, 2, 9)),
    (hemm.nn.EncMaxPool2d, nn.MaxPool2d(2, ceil_mode=True), (12, 2, 4, 5)),
    (hemm.nn.EncAdaptiveMaxPool1d, nn.AdaptiveMaxPool1d(3), (12, 2, 7)),
    (hemm.nn.EncAdaptiveMaxPool2d, nn.AdaptiveMaxPool2d((None, 2)), (12, 2, 3, 5)),
]
FUNCTIONS = {
    "max_pool1d": lambda x: torch.max_pool1d(x, 2),
    "max_pool2d": lambda x: F.max_pool2d(x[:, None], kernel_size=(1, 2), stride=1),
    "one-element-windows": lambda x: F.max_pool1d(x, 1, 2) * 2,
    "adaptive": lambda x: F.adaptive_max_pool1d(x, 1),
    "maximum": lambda x: torch.maximum(x[:, 0], x[:, 1]),
    "minimum-broadcast": lambda x: x.minimum(x[:, :1]),
    "constant": lambda x: torch.max(torch.linspace(-1, 1, 4), x),
    "far-constant": lambda x: torch.minimum(x, torch.tensor(1e4)),
    "amax": lambda x: x.amax(1, keepdim=True),
    "amin": lambda x: torch.amin(x, dim=(1, -1)),
}


def assert_traces_exactly(function, x):
    """Without polynomials, so that a wrong window cannot hide in their error."""
    captured = capture(function, function, x, "auto")
    (node,), (output,) = captured.graph.outputs, captured.interface.outputs
    rows = captured.graph.evaluate(captured.interface.rows(captured.example))[node]
    assert_matches(output.shaped(torch.from_numpy(rows), len(x)), function(x), 1e-12)


@pytest.mark.parametrize(("kind", "layer", "shape"), LAYERS)
def test_layer_converted(kind, layer, shape):
    # With negative inputs, padding with zeros would show.
    x = torch.randn(shape) - 1
    model = assert_converts(layer, x, tolerance=CLOSE)
    assert type(model.network) is kind
    assert_matches(model.network(x), layer(x), 2 * CLOSE)
    assert not torch.equal(model.network(x), layer(x))


@pytest.mark.parametrize(("kind", "layer", "shape"), LAYERS)
def test_layer_by_hand(kind, layer, shape):
    x, client = torch.rand(shape)[:2] - 1, general_client(depth=14)
    assert torch.equal(kind.from_module(layer)(x), layer(x))
    swapped = kind.from_module(layer, input_range=(-1, 0))
    assert_matches(client.decrypt(swapped(client.encrypt(x))), swapped(x), 1e-4)
    assert_matches(swapped(x), layer(x), 0.05)
    assert torch.autograd.gradcheck(swapped, x[:1].double().requires_grad_())
    with pytest.raises(hemm.HemmError, match="input_range"):
        layer(client.encrypt(x))


def test_ties_are_exact():
    x = torch.rand(2, 3, 1, 1).double().expand(2, 3, 6, 6)
    assert_matches(hemm.nn.EncMaxPool2d(3, input_range=(0, 1), degree=7)(x), x[..., :2, :2], 1e-12)


def test_the_winners_move_along_few_diagonals():
    x = torch.randn(12, 1, 16, 16)
    model = hemm.convert(nn.MaxPool2d(2), x[:1], calibration=x, tolerance=0.1, security=None)
    assert max(step.counts["plain_multiplications"] for step in model.plan.steps if step.algorithm) <= 2


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=25)
@given(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 2), st.booleans(), pairs(3, 8))
def test_any_window(kernel, stride, padding, dilation, ceil_mode, size):
    padding = tuple(min(pad, length // 2) for pad, length in zip(padding, kernel, strict=True))
    assume(all(d * (k - 1) < n + 2 * p for d, k, n, p in zip(dilation, kernel, size, padding, strict=True)))
    layer = nn.MaxPool2d(kernel, stride, padding, dilation, ceil_mode=ceil_mode)
    assert_traces_exactly(layer, torch.randn(2, 2, *size, generator=torch.Generator().manual_seed(0)).double())


@settings(max_examples=3)
@given(pairs(1, 4), pairs(2, 5), st.integers(10, 40))
def test_any_adaptive_window(output_size, size, batch):
    x = torch.randn(batch, 2, *size, generator=torch.Generator().manual_seed(0))
    assert_converts(nn.AdaptiveMaxPool2d(output_size), x, tolerance=CLOSE)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    x = torch.randn(12, 3, 4)
    assert_traces_exactly(FUNCTIONS[name], x.double())
    assert_converts(FUNCTIONS[name], x, tolerance=CLOSE)


def test_the_maximum_of_a_whole_tensor():
    assert_converts(torch.max, torch.randn(2, 3), calibration=torch.randn(20, 2, 3), margin=2, tolerance=CLOSE)


def test_an_ordinary_cnn(backend_name):
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3))
    assert_converts(net, torch.rand(12, 1, 6, 6), tolerance=CLOSE, backend=backend_name)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.MaxPool1d(2, return_indices=True), "return_indices=False"),
        (lambda x: F.adaptive_max_pool1d(x, 2, True), "return_indices=False"),
        (nn.MaxPool1d(2, padding=1, dilation=5), "only padding"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(hemm.HemmError, match=message):
        hemm.convert(function, torch.randn(12, 2, 4))
