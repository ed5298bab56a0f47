"""What a plan promises, at real security levels."""

import pytest
import torch
from torch import nn

import hemm_torch as hemm
import models
from hemm_torch.compiler.schedule import estimate
from hemm_torch.core.parameters import MODULUS_LIMITS
from hemm_torch.nn import EncSquare
from tests.support import REAL_BACKENDS, assert_converts, assert_matches, small


def mlp(activation=EncSquare):
    return nn.Sequential(nn.Linear(20, 12), activation(), nn.Linear(12, 4)).double()


@pytest.mark.parametrize("backend", REAL_BACKENDS)
@pytest.mark.parametrize(
    ("precision", "security", "size"), [(10, 128, 1), (24, 128, 1e4), (16, 192, 1e-6), (10, 256, 30)]
)
def test_precision_and_security_are_met(precision, security, size, backend):
    net, x = mlp(), size * torch.randn(50, 20).double()
    model = hemm.convert(net, x, precision=precision, security=security, backend=backend)
    parameters, client = model.plan.parameters, hemm.Client(model.spec, security=security)
    assert parameters.modulus_bits <= MODULUS_LIMITS[security][parameters.ring_degree]
    for encrypt in (client.encrypt, client.public_keys.encrypt):
        assert_matches(client.decrypt(model(encrypt(x))), net(x), 2.0**-precision)


def test_emulated_noise_is_near_the_real_one():
    net, x = mlp(), torch.randn(256, 20).double()
    model = hemm.convert(net, x)
    client = hemm.Client(model.spec)
    real = (client.decrypt(model(client.public_keys.encrypt(x))) - net(x)).std()
    assert 1 / 4 < (model.emulate(x) - net(x)).std() / real < 4


def test_degrees_rise_to_meet_the_tolerance():
    net, x, degrees = mlp(nn.ReLU), torch.randn(100, 20).double(), []
    for tolerance in (0.1, 0.01, 0.002):
        model, _ = small(net, x, tolerance=tolerance)
        assert_matches(model(x), net(x), tolerance)
        degrees.append(model.plan.steps[1].degree)
    assert degrees[0] < degrees[1] < degrees[2]
    with pytest.raises(hemm.HemmError, match=r"1 \(degree \(29, 31, 31, 31\).*tolerance=1e-07"):
        small(net, x, tolerance=1e-7)


def test_too_deep_gives_the_levels_by_layer():
    net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(40)))
    with pytest.raises(hemm.HemmError, match=r"depth 40.*32768.*0: 1, 1: 1"):
        hemm.convert(net, torch.randn(1, 2), backend="tenseal")


@pytest.mark.parametrize("batch", [1, 300, 512])
def test_stated_counts_are_what_runs(batch):
    net = nn.Sequential(nn.Conv1d(1, 3, 4, stride=2), nn.GELU(), nn.Flatten(), nn.Linear(24, 5), EncSquare())
    data = torch.randn(512, 1, 18)
    model, client = small(net, data[:batch], calibration=data, backend="simulate")
    simulator, x, ran = client.public_keys.evaluator.backend, client.encrypt(data[:batch]), []
    model(x)
    simulator.counts_by_limbs.clear()

    def check(step):
        blocks = -(-batch // x.store.rows.lanes)
        ran.append(simulator.counts == step.counts * blocks)
        simulator.counts_by_limbs.clear()

    model(x, progress=check)
    assert ran == [True] * 4


def test_the_mnist_cnn_on_both_packings():
    net, images = models.load("cnn"), torch.rand(4096, 1, 28, 28) * (torch.rand(4096, 1, 28, 28) < 0.2)
    model = hemm.convert(net, images[:1], calibration=images[:500], batch_sizes=(1, 4096))
    client, plan = hemm.Client(model.spec), model.plan
    assert [schedule.steps[0].algorithm for schedule in plan.schedules] == ["diagonal", "blas"]
    assert client.public_keys.nbytes == plan.key_bytes < 25e6
    for batch, schedule in zip((images[:1], images), plan.schedules, strict=True):
        x = client.encrypt(batch)
        y = model(x)
        assert (x.nbytes, y.nbytes) == (schedule.bytes_up, schedule.bytes_down)
        assert_matches(client.decrypt(y), net(batch))
    assert_matches(client.decrypt(client.encrypt(images[:1])), images[:1])
    for word in ("conv", "784 → 256", "diagonal", "5 → 4", " ms", "proved", "checked", "Public keys", "128-bit"):
        assert word in plan.details()


def test_planning_is_deterministic():
    net, x = mlp(nn.SiLU), torch.randn(30, 20).double()
    first, second = hemm.convert(net, x), hemm.convert(net, x)
    assert (first.spec, str(first.plan)) == (second.spec, str(second.plan))
    client = hemm.Client(first.spec)
    assert_matches(client.decrypt(second(client.encrypt(x))), net(x), 0.011)


def test_keys_past_the_cap_are_composed(monkeypatch):
    layer, x = nn.Linear(400, 400), torch.randn(1, 400)
    uncapped = assert_converts(layer, x).plan
    monkeypatch.setattr(estimate, "MAX_KEY_BYTES", 1)
    assert assert_converts(layer, x).plan.key_bytes < 0.6 * uncapped.key_bytes


def test_weights_past_the_budget_are_encoded_on_each_call():
    model = assert_converts(nn.Linear(40, 40), torch.randn(1, 40), cache_bytes=0, algorithm="diagonal")
    assert not model._compiled.cache._entries
    assert model.plan.steps[0].counts["encodings"] == model.plan.steps[0].counts["plain_multiplications"]


def test_one_lucky_example_does_not_narrow_the_bound():
    layer, x = nn.Linear(300, 1), torch.randn(17, 300)
    layer.bias.data -= layer(x[0]).detach() - 0.01
    for net in (layer, nn.Sequential(layer, EncSquare())):
        model = hemm.convert(net, x[:1])
        client = hemm.Client(model.spec)
        assert_matches(client.decrypt(model(client.encrypt(x))), net(x))


def test_features_of_very_different_sizes_cost_nothing():
    sizes, net, x = torch.logspace(-3, 6, 20).double(), mlp(), torch.randn(100, 20).double()
    model = hemm.convert(lambda x: net(x / sizes), x * sizes)
    client = hemm.Client(model.spec)
    assert model.plan.parameters.ring_degree == hemm.convert(net, x).plan.parameters.ring_degree
    encrypted = client.encrypt(x * sizes)
    assert_matches(client.decrypt(model(encrypted)), net(x))
    assert_matches(model.emulate(x * sizes), net(x))
    assert_matches(client.decrypt(encrypted) / sizes, x)
    with pytest.raises(hemm.HemmError, match=r"holds 5, outside the allowed range \[-0\."):
        client.encrypt(torch.full((1, 20), 5.0))
    with pytest.raises(hemm.HemmError, match="feature by feature"):
        encrypted + 1


def test_emulation_names_a_layer_that_leaves_its_range():
    net = mlp(nn.Tanh)
    model, _ = small(net, torch.randn(200, 20).double())
    with pytest.raises(hemm.HemmError, match="The input of 1 holds"):
        model.emulate(3 * net[0].weight[:1].sign())
