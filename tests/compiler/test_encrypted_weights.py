"""A server that sees neither the data nor the model."""

import gc
import pickle
from types import FunctionType, ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import hemm_torch as hemm
import models
from tests.support import assert_matches, small


class Net(nn.Module):
    """It has a constant of every kind."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv1d(1, 2, 3, stride=2), nn.BatchNorm1d(2), nn.Linear(8, 3)
        self.gain, self.shift = nn.Parameter(torch.tensor(0.731)), nn.Parameter(torch.randn(8))
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        hidden = self.norm(self.conv(x)).flatten(1)
        return self.out(self.gain * hidden.square() + hidden + self.shift)


def sealed(net, x, **options):
    model, client = small(net, x, encrypt_weights=True, **options)
    return model.encrypt_weights(client.public_keys), client


def test_it_gives_pytorchs_result(backend_name):
    net, x = Net().eval(), torch.randn(40, 1, 9)
    model, client = sealed(net, x[:4], calibration=x, batch_sizes=(1, 32), backend=backend_name)
    for served, batch in [(model, 1), (pickle.loads(pickle.dumps(model)), 40)]:
        assert_matches(client.decrypt(served(client.encrypt(x[:batch]))), net(x[:batch]))
    assert all(step.counts["multiplications"] for step in model.plan.steps if step.algorithm)


@pytest.mark.parametrize("algorithm", [None, "diagonal", "smmhe", "bicyclic-strassen", "e2dm"])
def test_with_any_algorithm(algorithm):
    layer, x = nn.Linear(30, 20), torch.randn(18, 30)
    model, client = sealed(layer, x, algorithm=algorithm, batch_dim=None)
    assert_matches(client.decrypt(model(client.encrypt(x))), layer(x))


def fractions_in(root):
    """Every array of numbers other than whole ones that can be reached from `root`."""
    seen, pending, found = set(), [root], []
    while pending:
        if id(x := pending.pop()) not in seen and not isinstance(x, type | ModuleType | FunctionType):
            seen.add(id(x))
            if isinstance(x, np.ndarray | torch.Tensor):
                found += [x] * bool((x != x.round()).any())
            pending += gc.get_referents(x)
    return found


@pytest.mark.parametrize("algorithm", [None, "smmhe"])
def test_it_holds_no_constant_in_the_clear(algorithm):
    model, client = small(Net().eval(), torch.randn(4, 1, 9), encrypt_weights=True, algorithm=algorithm)
    hidden = model.encrypt_weights(client.public_keys)
    assert fractions_in(model)
    assert not fractions_in(hidden)
    assert not hidden.state_dict()
    for operation in hidden._compiled.programs[0].operations:
        assert all(factor == round(factor) for factor in getattr(operation, "factors", ()))


def test_zeros_do_not_show():
    layer, x = nn.Linear(40, 40), torch.randn(1, 40)
    dense = sealed(layer, x)[0].plan.steps[0].counts
    layer.weight.data, layer.bias.data = torch.eye(40), torch.zeros(40)
    assert sealed(layer, x)[0].plan.steps[0].counts == dense


def test_it_is_bound_to_one_client():
    model, ours = small(nn.Linear(3, 2), torch.randn(1, 3), encrypt_weights=True)
    hidden, theirs = model.encrypt_weights(ours.public_keys), hemm.Client(model.spec, insecure=True)
    with pytest.raises(hemm.HemmError, match="Key mismatch"):
        hidden(theirs.encrypt(torch.zeros(1, 3)))
    for attempt in (hidden, hidden.emulate):
        with pytest.raises(hemm.HemmError, match="only on encrypted inputs"):
            attempt(torch.zeros(1, 3))


def test_refusals():
    layer, x = nn.Linear(3, 2), torch.randn(1, 3)
    model, client = small(layer, x, encrypt_weights=True)
    usual, other = small(layer, x)
    for attempt, reason in [
        (lambda: usual.encrypt_weights(other.public_keys), "encrypt_weights=True"),
        (lambda: model.encrypt_weights(other.public_keys), "not public keys for this model"),
        (lambda: model.encrypt_weights(client), "not public keys for this model"),
        (lambda: small(layer, x, encrypt_weights=True, algorithm="blas"), "weights in the clear"),
        (lambda: small(lambda y, z: y + layer(z), (x[:, :2], hemm.plain(x)), encrypt_weights=True), "plain input"),
    ]:
        with pytest.raises(hemm.HemmError, match=reason):
            attempt()


def test_the_mnist_cnn_at_128_bits():
    net, images = models.load("cnn"), torch.rand(64, 1, 28, 28) * (torch.rand(64, 1, 28, 28) < 0.2)
    model = hemm.convert(net, images, encrypt_weights=True)
    client = hemm.Client(model.spec)
    assert_matches(client.decrypt(model.encrypt_weights(client.public_keys)(client.encrypt(images))), net(images))
