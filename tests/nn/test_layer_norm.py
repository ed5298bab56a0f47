"""Layer norm, RMS norm and the functions that models write them with, against PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from tests.support import assert_converts, assert_matches, general_client, small

# The default tolerance and precision together.
CLOSE = 0.011
NORMS = [(hemm.nn.EncLayerNorm, nn.LayerNorm), (hemm.nn.EncRMSNorm, nn.RMSNorm)]


def trained(norm):
    for parameter in norm.parameters():
        parameter.data.uniform_(-2, 2)
    return norm


def degrees(model):
    return [step.degree for step in model.plan.steps if step.degree]


@pytest.mark.parametrize(("kind", "twin"), NORMS)
def test_layer_is_swapped_and_adopts_its_polynomial(kind, twin, backend_name):
    net, x = nn.Sequential(nn.Linear(6, 12), trained(twin(12))), torch.randn(40, 3, 6)
    model = assert_converts(net, x, tolerance=CLOSE, backend=backend_name)
    assert type(model[1]) is kind
    assert model.plan.parameters.depth == 1 + 3 + model[1].degree.bit_length()
    assert_matches(model.network(x), model(x), 1e-4)


@settings(max_examples=8)
@given(st.sampled_from([F.layer_norm, F.rms_norm]), st.lists(st.integers(3, 10), min_size=1, max_size=3), st.data())
def test_any_shape(norm, shape, data):
    normalized = shape[data.draw(st.integers(0, len(shape) - 1)) :]
    weight = torch.randn(normalized)
    assert_converts(lambda x: norm(x, normalized, weight, eps=0.1), 1 + torch.randn(12, *shape), tolerance=CLOSE)


def test_variances_that_span_four_orders_of_magnitude():
    x = torch.randn(100, 96) * torch.logspace(-0.5, 1.5, 100)[:, None]
    model = assert_converts(trained(nn.LayerNorm(96)), x, tolerance=CLOSE)
    assert model.plan.parameters.depth <= 14


@pytest.mark.parametrize(("kind", "twin"), NORMS)
@pytest.mark.parametrize("given", [{"input_range": (-4, 4)}, {"variance_range": (0.2, 5), "degree": 15}])
def test_with_a_range_it_runs_eagerly_and_in_the_clear(kind, twin, given):
    norm, x, client = trained(twin(16)), torch.randn(5, 16), general_client(depth=10)
    layer = kind.from_module(norm, **given)
    assert list(layer.state_dict()) == list(norm.state_dict())
    assert_matches(client.decrypt(layer(client.encrypt(x))), layer(x), 1e-4)
    assert_matches(layer(x), norm(x), 0.005)
    assert not torch.equal(layer(x), norm(x))
    assert torch.autograd.gradcheck(layer, x.double().requires_grad_())
    assert torch.equal(kind.from_module(norm)(x), norm(x))


FUNCTIONS = {
    "Llama's norm": lambda x: torch.arange(8) * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    "over a root": lambda x: (x - x.mean(-1, True)) / (x.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt(),
    "over a deviation": lambda x: x / (x.std(-1, keepdim=True) + 1e-6),
    "power": lambda x: (x * x + 1) ** -0.5,
    "root from zero": lambda x: (x * (torch.arange(8) > 0)).square().sqrt(),
    "negative reciprocal": lambda x: 2 / (x - 6),
    "plain over encrypted": lambda x: torch.arange(8) / (x + 6),
    "exp": torch.exp,
    "log": lambda x: (x + 5).log(),
    "erf GELU": lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_one_polynomial(name):
    assert len(degrees(assert_converts(FUNCTIONS[name], torch.randn(40, 8), tolerance=CLOSE))) == 1


def test_gelu_that_is_written_out_costs_what_gelu_does():
    def written_out(x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))

    x = torch.linspace(-56, 79, 400).reshape(50, 8)
    models = [assert_converts(net, x, tolerance=CLOSE) for net in (written_out, nn.GELU("tanh"), nn.SiLU())]
    assert [model.plan.parameters.depth for model in models] == [6, 6, 6]


def test_an_activation_before_a_norm_runs_once():
    assert (
        len(degrees(assert_converts(nn.Sequential(nn.GELU(), nn.RMSNorm(8)), torch.randn(40, 8), tolerance=CLOSE))) == 2
    )


def test_refusals():
    with pytest.raises(hemm.HemmError, match=r"div: the input of reciprocal covers .* across zero"):
        small(lambda x: 1 / x, torch.randn(20, 4))
    with pytest.raises(hemm.HemmError, match="holds zero"):
        hemm.nn.EncLayerNorm(4, variance_range=(0, 1))
    with pytest.raises(hemm.HemmError, match="Widen the range"):
        small(hemm.nn.EncLayerNorm(4, variance_range=(1, 2)), torch.randn(20, 4))
    with pytest.raises(hemm.HemmError, match="input_range"):
        hemm.nn.EncLayerNorm(4)(general_client().encrypt(torch.randn(4)))
    with pytest.raises(hemm.HemmError, match=r"shape \(4,\) got"):
        hemm.nn.EncRMSNorm(4)(general_client().encrypt(torch.randn(5)))
