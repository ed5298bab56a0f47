"""The composite ReLU, on plain numbers and in plans."""

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.approx.sign import GAPS, CompositeRelu
from tests.support import assert_matches, general_client, small

POSITIVE = torch.cat([torch.logspace(-7, 0, 2000), torch.linspace(0, 1, 20_000)]).double()
POINTS = torch.cat([POSITIVE, -POSITIVE])


@pytest.mark.parametrize("degree", GAPS)
def test_each_level_gains_a_bit(degree):
    levels = 1 + sum(stage.bit_length() for stage in degree)
    error = (CompositeRelu(degree, 8.0)(8 * POINTS) - torch.relu(8 * POINTS)).abs().max() / 8
    assert error < 3 * 2.0**-levels


@pytest.mark.parametrize("degree", GAPS)
@pytest.mark.parametrize("noise", [2**-14, -(2**-14)])
def test_noise_between_the_stages_does_not_grow(degree, noise):
    relu, step = CompositeRelu(degree, 1.0), POINTS
    for stage in relu.stages:
        assert step.abs().max() <= 1
        step = stage(step + noise)
    noisy, quiet = (float((y - torch.relu(POINTS)).abs().max()) for y in (POINTS * step, relu(POINTS)))
    assert noisy < quiet + abs(noise)


@pytest.mark.parametrize("degree", GAPS)
def test_past_its_range_it_is_right_or_far_off(degree):
    x = torch.linspace(1, 1.1, 10_001).double()
    error = (CompositeRelu(degree, 1.0)(x) - x).abs()
    assert ((error > 0.01) & (error < 1000)).sum() * (x[1] - x[0]) < 2.5e-4


def network():
    return nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 4)).double()


def test_a_tolerance_that_no_series_meets_takes_a_composite(backend_name):
    net, x = network(), torch.randn(40, 6).double()
    model, client = small(net, x, tolerance=5e-5, precision=15, backend=backend_name)
    assert_matches(client.decrypt(model(client.encrypt(x))), net(x), 5e-5 + 2**-15)

    # No level goes to anything but the stages and the product.
    steps = [step for step in model.plan.steps if step.name == "1"]
    assert tuple(step.degree for step in steps) == (*model[1].degree, None)
    assert model.plan.parameters.depth == 3 + sum(degree.bit_length() for degree in model[1].degree)
    assert_matches(model.network(x), model(x), 1e-7)


def test_a_composite_is_reported_and_kept(tmp_path):
    net, x = network(), torch.randn(40, 6).double()
    model, client = small(net, x, tolerance=5e-5, precision=15)
    layer = hemm.error_report(model, client, x)["1"]
    assert layer.in_range
    assert 0 < layer.approximation < 2e-4
    assert small(model.network, x)[0][1].degree == model[1].degree
    hemm.save(model, tmp_path / "model")
    assert torch.equal(hemm.load(tmp_path / "model")(x), model(x))


def test_a_composite_by_hand():
    layer, x = hemm.nn.EncReLU(input_range=(-2, 5), degree=(13, 15, 15)), torch.linspace(-2, 5, 60).reshape(5, 12)
    client = general_client(depth=14)
    assert_matches(client.decrypt(layer(client.encrypt(x))), torch.relu(x), 3e-4)
    assert torch.autograd.gradcheck(layer, x[1].double().requires_grad_(), atol=1e-3)


@pytest.mark.parametrize(("kind", "degree"), [(hemm.nn.EncReLU, (7, 7)), (hemm.nn.EncTanh, (13, 15, 15))])
def test_other_composites_are_refused(kind, degree):
    with pytest.raises(hemm.HemmError, match="no composite of degree"):
        kind(input_range=(-1, 1), degree=degree)
