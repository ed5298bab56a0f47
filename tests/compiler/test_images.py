"""Convolutional networks on grids, on the small test ring."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from hemm_torch.compiler import pipeline
from hemm_torch.compiler.layout.candidates import LayoutCandidates
from hemm_torch.compiler.search.jobs import Jobs
from tests.support import assert_converts, assert_matches, small

SLOTS = 512


@contextmanager
def on_a_grid(number=0):
    """Leaves the planner one grid, counted from the coarsest, and the smallest ring."""
    variants = LayoutCandidates._variants

    def only_one(self, assignment, **options):
        grids = [x for x in variants(self, assignment, **options) if x is not assignment and not x.windows]
        return [grids[-1 - number % len(grids)]] if grids else [assignment] * (assignment.lanes == 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LayoutCandidates, "_variants", only_one)
        yield


@st.composite
def convolutions(draw):
    dims, transposed = draw(st.integers(1, 3)), draw(st.booleans())
    groups, inputs, outputs = (draw(st.integers(1, 3)) for _ in range(3))
    kernel, stride, padding, dilation = (
        draw(st.tuples(*[st.integers(low, high)] * dims)) for low, high in ((1, 3), (1, 3), (0, 1), (1, 2))
    )
    pixels = draw(st.tuples(*[st.integers(5, (700, 30, 9)[dims - 1] // (1 + 2 * transposed) + 3)] * dims))
    torch.manual_seed(0)
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    layer = kind(groups * inputs, groups * outputs, kernel, stride, padding, dilation=dilation, groups=groups)
    return layer, torch.randn(draw(st.integers(1, 3)), groups * inputs, *pixels)


@settings(max_examples=25)
@given(convolutions(), st.integers(0, 2))
def test_any_convolution_on_any_grid(case, grid):
    layer, x = case
    assume(layer(x)[0, 0].numel() > 1)
    with on_a_grid(grid):
        assert_converts(layer, x)


@settings(max_examples=8)
@given(st.integers(2, 9), st.integers(9, 36), st.sampled_from([1, 3, 5]), st.integers(1, 2), st.integers(0, 2))
def test_a_separable_block_after_a_stride(channels, side, kernel, stride, grid):
    torch.manual_seed(0)
    depthwise = nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels)
    net = nn.Sequential(nn.Conv2d(2, channels, 3, 2, 1), depthwise, nn.Conv2d(channels, 2 * channels, 1))
    with on_a_grid(grid):
        assert_converts(net, torch.randn(1, 2, side, side - 1))


class Between(nn.Module):
    """A strided convolution, then something that stands between convolutions, and another one."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.first, self.side = middle, nn.Conv2d(2, 8, 3, 2, 1), nn.Conv2d(8, 8, 1)
        self.last = nn.LazyConv2d(4, 3, padding=1)

    def forward(self, x):
        return self.last(self.middle(self.first(x).square(), self.side).square())


BETWEEN = {
    "residual": lambda x, side: x + side(x),
    "concatenation": lambda x, side: torch.cat([x, side(x)], 1),
    "shuffle": lambda x, side: side(torch.channel_shuffle(x, 2)),
    "split": lambda x, side: side(x)[:, :4] + x[:, 4:],
    "excitation": lambda x, side: x * side(x.mean((2, 3), keepdim=True)),
    "upsampling": lambda x, side: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x, side: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "average": lambda x, side: F.avg_pool2d(x, 3, 2, 1),
    "maximum": lambda x, side: F.max_pool2d(x, 3, 2, 1),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_stands_between_convolutions_keeps_the_layout(name):
    net, x = Between(BETWEEN[name]), torch.rand(12, 2, 28, 28)
    expected = net(x)
    with on_a_grid():
        model, client = small(net, x[:1], calibration=x, tolerance=0.02)
    assert_matches(client.decrypt(model(client.encrypt(x[:2]))), expected[:2], 0.03)
    # In order, a stride alone would fill all diagonals of several pairs of ciphertexts.
    assert max(step.counts["plain_multiplications"] for step in model.plan.steps) < 1.5 * SLOTS


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_planner_takes_a_grid_for_a_stride(channels_last):
    layer, x = nn.Conv2d(4, 8, 3, 2, 1), torch.randn(1, 4, 32, 32)
    net = (lambda x: layer(x.permute(0, 3, 1, 2))) if channels_last else layer
    (step,) = assert_converts(net, x.permute(0, 2, 3, 1) if channels_last else x).plan.steps
    weights_in_use = layer.weight.numel() * 16 * 16
    assert step.counts["plain_multiplications"] * SLOTS <= 2 * weights_in_use


def test_a_batch_fills_the_slots_that_one_image_leaves_empty():
    net = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), hemm.nn.EncSquare(), nn.Conv2d(2, 4, 3, 2, 1))
    x = torch.randn(4, 1, 7, 7)
    with on_a_grid():
        model, client = small(net, x)
    request = client.encrypt(x)
    assert request.ciphertext_count == 1
    assert_matches(client.decrypt(model(request)), net(x))


class Residual(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.up, self.down = nn.Conv2d(16, 24, kernel, padding="same"), nn.Conv2d(24, 16, kernel, padding="same")

    def forward(self, x):
        return x + self.down(self.up(x).square())


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_convolution_with_few_pixels_runs_inside_a_bootstrap(kernel, monkeypatch, tmp_path):
    net, x, priced = nn.Sequential(*(Residual(kernel) for _ in range(3))), torch.rand(40, 16, 3, 4), Jobs._inside
    monkeypatch.setattr(Jobs, "_inside", lambda *given: (found := priced(*given)) and (found[0], 1e-9))
    with on_a_grid():
        model, client = small(net, x[:1], calibration=x, bootstrap=True, precision=6)
    assert {"1.up", "1.down"} <= {step.name for step in model.plan.steps if step.variant == "in a bootstrap"}
    hemm.save(model, tmp_path / "model")
    assert_matches(client.decrypt(hemm.load(tmp_path / "model")(client.encrypt(x[:2]))), net(x[:2]), 2**-6)


def test_ranges_by_channel_lower_the_degree_of_a_relu(monkeypatch):
    net = nn.Sequential(nn.Conv2d(2, 6, 3), nn.ReLU(), nn.Conv2d(6, 2, 3))
    with torch.no_grad():
        for tensor in (net[0].weight, net[0].bias):
            tensor[0] *= 30
        net[2].weight[:, 0] /= 1000
    x = torch.randn(30, 2, 8, 8)
    model, client = small(net, x[:1], calibration=x)
    assert_matches(client.decrypt(model(client.encrypt(x))), net(x), 0.011)
    monkeypatch.setattr(pipeline, "equalize_channels", lambda graph, inputs: graph)
    with_one_range = hemm.convert(net, x[:1], calibration=x, security=None)
    assert model.plan.parameters.depth <= with_one_range.plan.parameters.depth - 2
