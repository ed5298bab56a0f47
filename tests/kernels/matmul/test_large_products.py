"""The algorithms on coefficient formats at 128 bits, and the planner's choice between them and slots."""

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from tests.support import ALGORITHMS, assert_matches, in_coefficients


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_at_128_bits(algorithm):
    a, b = torch.randn(2100, 48), torch.randn(48, 48)
    function, example = (lambda x: x @ b), (a,)
    if algorithm in ("blas-transpose", "blas-rgsw"):
        function, example = torch.matmul, (a[:20], b)
    model = hemm.convert(function, example, algorithm=algorithm)
    client = hemm.Client(model.spec)
    assert in_coefficients(model.spec)
    assert_matches(client.decrypt(model(*client.encrypt(*example))), function(*example))


def test_structured_a_mlwe_at_128_bits():
    layer, x = nn.Linear(24, 24), torch.randn(500, 24)
    model = hemm.convert(layer, x, algorithm="blas-precomputed")
    client = hemm.Client(model.spec)
    assert model.plan.steps[0].layout.startswith("structured-A MLWE")
    assert_matches(client.decrypt(model(client.encrypt(x))), layer(x))


@pytest.mark.parametrize(
    ("n", "m", "p", "expected"),
    [
        (128, 768, 768, "packed-rows"),
        (1024, 1024, 32, "packed-rows"),
        (2048, 256, 256, "blas"),
        (8192, 256, 256, "blas-shared-a"),
    ],
)
def test_the_choice_for_a_layer(n, m, p, expected):
    assert hemm.convert(nn.Linear(m, p), torch.randn(n, m)).plan.steps[0].algorithm == expected


@pytest.mark.parametrize("shapes", [[(10, 768)], [(128, 64)], [(600, 600), (600, 600)]])
def test_what_the_first_release_ran_in_slots_still_takes_the_public_key_and_sums(shapes):
    inputs = tuple(map(torch.randn, shapes))
    function = torch.matmul if len(inputs) == 2 else nn.Linear(shapes[0][1], 768)
    model = hemm.convert(function, inputs)
    client = hemm.Client(model.spec)
    request = client.public_keys.encrypt(*inputs)
    y = model(*request) if len(inputs) == 2 else model(request)
    assert_matches(client.decrypt(y + y + 1), 2 * function(*inputs) + 1)
    assert in_coefficients(hemm.convert(function, inputs, bandwidth=1e9).spec)


def test_a_large_product_of_ciphertexts_needs_no_slots():
    model = hemm.convert(torch.matmul, (torch.randn(2048, 512), torch.randn(512, 2048)))
    assert model.plan.steps[0].algorithm in ALGORITHMS


def test_one_token_or_a_later_step_keeps_to_slots():
    layer = nn.Linear(64, 64)
    assert not in_coefficients(hemm.convert(layer, torch.randn(1, 64)).spec)
    assert not in_coefficients(hemm.convert(lambda x: layer(x) ** 2, torch.randn(4096, 64)).spec)


def test_hybrid_layers_on_many_tokens():
    net, x = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128)), torch.randn(4, 100, 128)
    model = hemm.hybrid(net, x, layers=["0", "2"])
    assert all(in_coefficients(layer.spec) for layer in model.server_model.specs.values())
    assert_matches(model(x), net(x))
    assert_matches(model(x[:1, :7]), net(x[:1, :7]))
