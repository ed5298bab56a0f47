"""What `convert` makes of whole models and functions."""

import copy
import pickle
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import hemm_torch as hemm
from tests.support import assert_converts, assert_matches, small

Pair = namedtuple("Pair", "first second")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, 2, 3, padding=1), nn.Linear(2, 3)
        self.block = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        x = F.silu(self.stem(x))
        out = self.block(x)
        out += x
        self.relu(out)
        return self.head(F.adaptive_avg_pool2d(out, 1).view(x.size(0), -1))


def run(model, client, *inputs):
    return client.decrypt(model(client.encrypt(*inputs)))


def test_follows_forward_and_leaves_the_original(backend_name):
    net, data = Residual().eval(), torch.randn(64, 1, 5, 5)
    before = copy.deepcopy(net.state_dict())
    model, client = small(net, data[:1], calibration=data, backend=backend_name)
    assert_matches(run(model, client, data[:3]), net(data[:3]), 0.015)
    assert [step.name for step in model.plan.steps] == ["stem", "silu", "block.0", "add", "relu", "head"]
    assert isinstance(model.head, hemm.nn.EncLinear)
    assert type(net.head) is nn.Linear
    assert list(model.network.state_dict()) == list(before)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_structures_are_kept():
    def function(a, b, flip):
        return {"pair": Pair(a + b, (a * b).sum(1)), "list": [-a if flip else a]}

    a, b = torch.randn(2, 4, 3)
    model, client = small(function, {"a": a, "b": b, "flip": True})
    encrypted = client.encrypt(a=a, b=b)
    for result in (model(**encrypted), model(encrypted), model(**encrypted, flip=True)):
        decrypted = client.decrypt(result)
        assert_matches(decrypted, function(a, b, True))
        assert isinstance(decrypted["pair"], Pair)
    with pytest.raises(hemm.HemmError, match="'flip' was True"):
        model(**encrypted, flip=False)
    with pytest.raises(hemm.HemmError, match=r"takes the inputs \['a', 'b'\]"):
        model(a=encrypted["a"])


def test_integer_results_are_rounded():
    x = torch.arange(12).reshape(3, 4)
    assert torch.equal(run(*small(lambda x: x * x - 3, x), x), x * x - 3)


def test_plain_inputs_change_from_call_to_call(backend_name):
    table = nn.Embedding(9, 4)

    def pool(x, mask, positions):
        weights = mask.view(mask.size(0), -1, 1) / mask.sum(1)[:, None, None]
        return ((x + table(positions)) * weights).sum(1)

    def inputs(batch):
        return (
            torch.rand(batch, 5, 4),
            (torch.arange(5) < torch.randint(2, 6, (batch, 1))).float(),
            torch.randperm(9)[:5],
        )

    x, mask, positions = inputs(8)
    model, client = small(pool, (x, hemm.plain(mask), hemm.plain(positions)), backend=backend_name, margin=2)
    for batch in (1, 7):
        x, mask, positions = inputs(batch)
        assert_matches(client.decrypt(model(*client.encrypt(x), mask, positions)), pool(x, mask, positions))
        assert_matches(run(model, client, x, mask, positions), pool(x, mask, positions))


def test_a_plain_input_is_never_frozen_into_the_plan():
    x = torch.randn(2, 3)
    for peek in (
        lambda x, p: x * p.sum().item(),
        lambda x, p: x * torch.tensor(p.tolist()),
        lambda x, p: x * p.numpy(),
    ):
        with pytest.raises(hemm.HemmError):
            hemm.convert(peek, (x, hemm.plain(x)))
    model, client = small(torch.matmul, (x, hemm.plain(torch.rand(3, 4))))
    weights = torch.rand(3, 4)
    assert_matches(run(model, client, x, weights), x @ weights)


W = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.mark.parametrize(
    ("function", "shape", "other_shape"),
    [
        (lambda x: x @ W.T, (2, 4), (9, 4)),
        (lambda x: x @ W.T, (1, 5, 4), (2, 5, 4)),
        (lambda x: W @ x, (4, 3), (4, 8)),
        (lambda x: x.mean(0), (5, 2, 3), (5, 7, 3)),
        (lambda x: (x @ W[:1].T).squeeze(), (1, 4), (6, 4)),
        (lambda x: (x @ W[:1].T).squeeze(), (6, 4), (1, 4)),
    ],
)
def test_the_batch_dimension_is_found(function, shape, other_shape):
    x = torch.rand(other_shape)
    assert_matches(run(*small(function, torch.rand(shape), margin=4), x), function(x))


@pytest.mark.parametrize(
    "function",
    [lambda x: x - x.mean(0), lambda x: x / len(x), lambda x: x.view(1, -1), lambda x: x.flip(0), lambda x: x + W.T],
)
def test_dependent_rows_are_no_batch(function):
    x = torch.rand(4, 3)
    model, client = small(function, x)
    assert_matches(run(model, client, x), function(x))
    with pytest.raises(hemm.HemmError, match=r"\(6, 3\).*\(4, 3\)"):
        client.encrypt(torch.rand(6, 3))
    with pytest.raises(hemm.HemmError, match="batch_dim=0 is not a batch"):
        small(function, x, batch_dim=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: x,
        lambda x, y: x.numpy(),
        lambda x, y: (x, y),
        lambda x, y: x.split(10),
        lambda x, y: iter(x.split(7)),
        lambda x, y: TensorDataset(x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=8),
    ],
)
def test_every_form_of_calibration(wrap):
    x = torch.linspace(-2, 6, 60).reshape(20, 3)
    model, _ = small(nn.Linear(3, 2), torch.zeros(1, 3), calibration=wrap(x, torch.arange(20)), margin=0)
    assert model.spec.inputs[0].allowed == (-2, 6)


@pytest.mark.parametrize(
    ("function", "depth"),
    [
        (lambda x: 0.1 * x * x + 0.5 * x + 0.2, 1),
        (lambda x: x * x * x * x, 2),
        (lambda x: (((((0.1 * x + 0.3) * x - 1) * x + 0.7) * x + 2) * x - 1) * x + 4, 3),
        (lambda x: (x - 1) * (x - 2) * (x + 3) * (x + 0.5), 2),
        (lambda x: x.square().square().square(), 3),
        (lambda x: 0.37 * x + 1, 0),
    ],
)
def test_polynomials_take_the_least_depth(function, depth):
    assert assert_converts(function, torch.randn(8, 5)).plan.parameters.depth == depth


def test_an_untraceable_model_is_refused():
    for function in (lambda x: x + torch.rand(3), lambda x: x * (2 if isinstance(x, torch.Tensor) else 3)):
        with pytest.raises(hemm.HemmError, match="does not give the model's own result"):
            hemm.convert(function, torch.randn(2, 3))


def test_changed_weights_are_refused():
    x = torch.randn(1, 3)
    model, client = small(nn.Linear(3, 2), x)
    model.network.load_state_dict(nn.Linear(3, 2).state_dict())
    for stale in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(hemm.HemmError, match="weights have changed"):
            stale(client.encrypt(x))


def test_only_its_own_fresh_inputs_enter_a_model():
    x = torch.randn(1, 3)
    (model, client), (_, other) = small(nn.Linear(3, 2), x), small(nn.Linear(3, 9), 100 * x)
    for stranger in (other.encrypt(x), client.encrypt(x) * 2, client.encrypt(x).add_(1)):
        with pytest.raises(hemm.HemmError, match="was not encrypted as this input"):
            model(stranger)


@pytest.mark.parametrize(
    "options",
    [
        {"margin": -1}, {"precision": 0}, {"precision": 70}, {"tolerance": 0}, {"security": 100}, {"backend": "gpu"},
        {"scheme": "rot13"}, {"algorithm": "fast"}, {"batch_dim": "first"}, {"batch_dim": 5}, {"batch_sizes": [0]},
        {"calibration": []}, {"calibration": 3}, {"calibration": torch.ones(4, 4)}, {"encrypt_weights": "yes"},
    ],
)  # fmt: skip
def test_a_bad_option_is_named(options):
    with pytest.raises(hemm.HemmError, match=next(iter(options))):
        hemm.convert(nn.Linear(3, 2), torch.randn(1, 3), **options)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[:10] * 2, lambda x: x * 2 if len(x) > 16 else x, lambda x: (x, len(x))[: 1 + (len(x) < 99)]],
)
def test_code_that_changes_with_a_large_batch_has_no_batch(function):
    model, _ = small(function, torch.rand(4, 3))
    assert 0 not in model.spec.inputs[0].arrangement.row_dims


def test_a_batch_of_one_that_differs_is_refused():
    def function(x):
        return x.view(-1, 2, 2, 2).squeeze().sum(1)

    x = torch.rand(4, 8)
    model, client = small(function, x)
    assert_matches(run(model, client, x[:2]), function(x[:2]))
    with pytest.raises(hemm.HemmError, match="size of 2 or more"):
        client.encrypt(x[:1])


def test_a_plain_input_reduced_over_the_batch():
    def function(x, lengths):
        return x * (lengths / lengths.max())

    x, lengths = torch.rand(8, 3), torch.tensor([8.0, 8, 8, 4, 4, 4, 5, 6])[:, None]
    assert_matches(run(*small(function, (x, hemm.plain(torch.full((8, 1), 8.0)))), x, lengths), function(x, lengths))


@pytest.mark.parametrize("centre", [70, 293.15, 1500])
def test_a_shifted_polynomial_keeps_its_precision(centre):
    def horner(x):
        t = total = (x - centre) / 4
        for k in range(1, 7):
            total = total * t + 1 / k
        return total

    assert_converts(horner, torch.randn(50, 4).double() + centre, precision=22, tolerance=2**-22)


def test_a_high_power_in_a_sum():
    assert (
        assert_converts(lambda x: x**31 + x * x * x**29 + x**30, torch.rand(20, 4) * 2 - 1).plan.parameters.depth == 5
    )


def test_pruned_layers_convert():
    layer = prune.l1_unstructured(nn.Linear(5, 4), "weight", 0.5)
    assert assert_converts(layer, torch.randn(2, 5)).plan.parameters.depth == 1


def test_inference_mode_and_reloaded_weights():
    layer, x = nn.Linear(3, 2), torch.randn(1, 3)
    with torch.inference_mode():
        model, client = small(layer, x)
        model.load_state_dict(model.state_dict())
        assert_matches(run(copy.deepcopy(model), client, x), layer(x))


def test_eager_work_on_a_result_is_right_or_refused():
    layer, x = nn.Linear(8, 4), torch.randn(1, 8)
    model = hemm.convert(layer, x)
    client = hemm.Client(model.spec)
    y, refusals = model(client.encrypt(x)), []
    for shift in (1.3**k for k in range(60)):
        try:
            assert_matches(client.decrypt(shift - y), shift - layer(x))
        except hemm.HemmError as error:
            refusals.append(str(error))
    assert 0 < len(refusals) < 50
    assert all("could overflow" in refusal for refusal in refusals)
