"""The encrypted layers against the PyTorch layers that they replace."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from tests.support import assert_converts, assert_matches, general_client


def trained(norm):
    for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        tensor.data.uniform_(0.5, 2)
    return norm.eval()


LAYERS = [
    (hemm.nn.EncLinear, lambda: nn.Linear(7, 3), (2, 4, 7)),
    (hemm.nn.EncLinear, lambda: nn.Linear(7, 3, bias=False), (7,)),
    (hemm.nn.EncConv1d, lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (2, 4, 11)),
    (hemm.nn.EncConv1d, lambda: nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular"), (2, 9)),
    (hemm.nn.EncConv2d, lambda: nn.Conv2d(2, 3, (3, 5), padding="same"), (2, 2, 6, 7)),
    (hemm.nn.EncConv2d, lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), (1, 2, 5, 5)),
    (hemm.nn.EncAvgPool1d, lambda: nn.AvgPool1d(3, 2, 1), (2, 3, 10)),
    (hemm.nn.EncAvgPool2d, lambda: nn.AvgPool2d((3, 2), 2, 1, ceil_mode=True, count_include_pad=False), (2, 2, 8, 7)),
    (hemm.nn.EncAvgPool2d, lambda: nn.AvgPool2d(2, divisor_override=3), (2, 6, 6)),
    (hemm.nn.EncAdaptiveAvgPool1d, lambda: nn.AdaptiveAvgPool1d(4), (2, 3, 10)),
    (hemm.nn.EncAdaptiveAvgPool2d, lambda: nn.AdaptiveAvgPool2d((3, None)), (2, 2, 7, 5)),
    (hemm.nn.EncBatchNorm1d, lambda: trained(nn.BatchNorm1d(4)), (3, 4)),
    (hemm.nn.EncBatchNorm2d, lambda: trained(nn.BatchNorm2d(3)), (2, 3, 4, 4)),
]
ACTIVATIONS = [
    (hemm.nn.EncReLU, nn.ReLU(inplace=True)),
    (hemm.nn.EncGELU, nn.GELU()),
    (hemm.nn.EncGELU, nn.GELU("tanh")),
    (hemm.nn.EncSiLU, nn.SiLU()),
    (hemm.nn.EncSigmoid, nn.Sigmoid()),
    (hemm.nn.EncTanh, nn.Tanh()),
]


@pytest.mark.parametrize(("kind", "make", "shape"), LAYERS)
def test_layer_by_hand_and_converted(kind, make, shape, backend_name):
    layer, x, client = make(), torch.randn(shape), general_client(backend_name)
    swapped = kind.from_module(layer)
    assert type(layer) is not kind
    assert list(swapped.state_dict()) == list(layer.state_dict())
    assert torch.equal(swapped(x), layer(x))
    assert_matches(client.decrypt(swapped(client.encrypt(x))), layer(x), 1e-4)
    assert type(assert_converts(layer, x, backend=backend_name).network) is kind


sizes = st.integers(1, 3)


@given(
    sizes,
    sizes,
    sizes,
    st.tuples(sizes, sizes),
    st.tuples(sizes, sizes),
    st.integers(0, 2),
    sizes,
    st.integers(3, 9),
    st.integers(1, 70),
)
def test_any_convolution(groups, inputs, outputs, kernel, stride, padding, dilation, side, batch):
    assume(dilation * (max(kernel) - 1) < side + 2 * padding)
    layer = nn.Conv2d(groups * inputs, groups * outputs, kernel, stride, padding, dilation, groups)
    assert_converts(layer, torch.randn(batch, groups * inputs, side, side + 1))


@pytest.mark.parametrize(("kind", "layer"), ACTIVATIONS)
def test_activation_is_its_polynomial_in_the_clear_too(kind, layer):
    swapped, client = kind.from_module(layer, input_range=(-2, 5), degree=15), general_client(depth=5)
    x = torch.linspace(-2, 5, 50).reshape(5, 10)
    assert_matches(client.decrypt(swapped(client.encrypt(x))), swapped(x.clone()), 1e-5)
    assert_matches(swapped(x.clone()), layer(x.clone()), 0.02)
    assert not torch.equal(swapped(x.clone()), layer(x.clone()))
    assert torch.autograd.gradcheck(lambda x: swapped(x.clone()), x[0].double().requires_grad_())


@pytest.mark.parametrize(("kind", "layer"), ACTIVATIONS)
def test_activation_is_calibrated(kind, layer, backend_name):
    net, x = nn.Sequential(nn.Linear(6, 9), layer, nn.Linear(9, 4)), 3 * torch.randn(200, 6)
    model = assert_converts(net, x, tolerance=0.011, backend=backend_name)
    step = model.plan.steps[1]
    assert step.levels[0] - step.levels[1] == step.degree.bit_length()
    assert isinstance(model[1], kind)
    assert_matches(model.network(x), model(x), 1e-5)


def test_activation_without_a_range_is_refused_eagerly():
    x = general_client().encrypt(torch.ones(3))
    for activation in (hemm.nn.EncReLU(), torch.sigmoid):
        with pytest.raises(hemm.HemmError, match="input_range"):
            activation(x)


def test_a_given_range_is_kept_and_checked():
    layer = hemm.nn.EncTanh(input_range=(-4, 4), degree=7)
    assert assert_converts(layer, torch.randn(4, 5)).plan.steps[0].range == (-4, 4)
    with pytest.raises(hemm.HemmError, match="Widen the range"):
        hemm.convert(layer, torch.tensor([1.0, 4.5]))


@pytest.mark.parametrize("degree", range(10))
def test_polynomial_at_the_least_depth(degree):
    coefficients, x, client = torch.randn(degree + 1), torch.rand(4, 5) * 2 - 1, general_client()
    layer = hemm.nn.EncPolynomial(coefficients.tolist())
    assert_matches(layer(x), sum(c * x**k for k, c in enumerate(coefficients)), 1e-5)
    result = layer(client.encrypt(x))
    assert_matches(client.decrypt(result), layer(x))
    assert 4 - result.levels_left <= degree.bit_length()
    assert assert_converts(layer, x).plan.parameters.depth == max(degree - 1, 0).bit_length()


def test_from_module_refuses_another_layer():
    with pytest.raises(hemm.HemmError, match=r"nn\.Linear, not Conv1d"):
        hemm.nn.EncLinear.from_module(nn.Conv1d(1, 1, 1))


def test_a_registered_layer_is_swapped_in():
    class Opaque(nn.Module):
        def forward(self, x):
            return torch.tensor(x.numpy() ** 2)

    hemm.register_layer(Opaque)(lambda module: hemm.nn.EncSquare())
    assert isinstance(assert_converts(nn.Sequential(Opaque()), torch.randn(2, 3))[0], hemm.nn.EncSquare)
