"""Kinds of trouble that users of other encrypted-tensor libraries have reported."""

import copy
import gc
import multiprocessing
import pickle
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.compiler.layout import candidates
from hemm_torch.core.implicit import ImplicitMatrix
from hemm_torch.nn import EncSquare
from tests.support import REAL_BACKENDS, assert_converts, assert_matches, general_client, small


def mlp(activation=EncSquare):
    return nn.Sequential(nn.Linear(6, 5), activation(), nn.Linear(5, 3))


def test_running_out_of_depth_gives_both_depths(backend_name):
    x = general_client(backend_name, depth=2).encrypt(torch.rand(3))
    for product in (lambda y: y * x, lambda y: y @ torch.eye(3), lambda y: y * 0.5):
        with pytest.raises(hemm.HemmError, match="needs depth 3, but its keys have depth 2"):
            product(product(product(x)))


@pytest.mark.parametrize("algorithm", ["diagonal", "blas"])
@pytest.mark.parametrize("kind", ["identity", "zeros", "pruned"])
def test_special_weights(kind, algorithm, backend_name):
    layer = nn.Linear(100, 100)
    pruned = layer.weight.data * (torch.rand(100, 100) < 0.1)
    layer.weight.data = {"identity": torch.eye(100), "zeros": torch.zeros(100, 100), "pruned": pruned}[kind]
    assert_converts(layer, torch.randn(2, 100), backend=backend_name, algorithm=algorithm)


@pytest.mark.parametrize(
    "zero", [lambda x: x - x, lambda x: x * 0, lambda x: x * torch.zeros(5), lambda x: (x - x) * x]
)
def test_encrypted_zeros(zero, backend_name):
    client, x = general_client(backend_name), torch.randn(2, 5)
    assert_matches(client.decrypt(zero(client.encrypt(x))), torch.zeros(2, 5), 1e-6)
    assert_converts(zero, x, backend=backend_name)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([float("nan"), float("inf"), 1e300], "nan"),
        (torch.tensor([0, float("inf"), 0]), "inf"),
        (np.array([0, 0, 1e300]), r"1e\+300"),
        (torch.empty(0), "empty"),
        ("text", "str"),
        (torch.ones(3) * 1j, "complex"),
        ([[1, 2], [3]], "not numeric"),
    ],
)
def test_input_that_cannot_be_encrypted(value, cause):
    for client in (general_client(), small(torch.neg, torch.randn(3))[1]):
        with pytest.raises(hemm.HemmError, match=cause):
            client.encrypt(value)


def test_input_outside_the_calibration():
    model, client = small(mlp(), torch.zeros(1, 6), calibration=torch.linspace(-1, 1, 60).reshape(10, 6), margin=0.5)
    for entry in (client.encrypt, client.public_keys.encrypt, model.emulate):
        with pytest.raises(hemm.HemmError, match=r"holds 50, outside the allowed range \[-1.5, 1.5\]"):
            entry(torch.full((1, 6), 50.0))


def test_overflow_is_noticed(backend_name):
    client = general_client(backend_name, depth=2, bound=100.0)
    x = client.encrypt(torch.rand(300) * 50 + 50)
    with pytest.raises(hemm.HemmError, match="outside the planned bound"):
        client.decrypt(x**4)


def test_a_polynomial_that_leaves_its_range_is_noticed(backend_name):
    # The two features cancel on the calibration inputs, and each stays within its range later.
    calibration = torch.randn(200, 1) + 0.05 * torch.randn(200, 2)
    model, client = small(lambda x: torch.relu(x[:, 0] - x[:, 1]), calibration, backend=backend_name)
    with pytest.raises(hemm.HemmError, match="outside the planned bound"):
        client.decrypt(model(client.encrypt(torch.tensor([[1.0, -1.0]]))))


def test_convolutions_in_a_row(backend_name):
    net = nn.Sequential(nn.Conv2d(1, 4, 3), EncSquare(), nn.Conv2d(4, 8, 3, stride=2, padding=1))
    assert_converts(net, torch.randn(1, 1, 12, 12), backend=backend_name)


def test_pooling_and_batch_norm_cost_no_level(backend_name):
    net = nn.Sequential(
        nn.BatchNorm2d(1), nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), EncSquare(),
        nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(18, 4), nn.BatchNorm1d(4),
    )  # fmt: skip
    net(3 * torch.randn(32, 1, 6, 6) + 2)
    plan = assert_converts(net.eval(), torch.randn(2, 1, 6, 6), backend=backend_name).plan
    assert plan.parameters.depth == 3
    assert [(step.name, set(step.folded)) for step in plan.steps] == [
        ("1", {"0", "2"}),
        ("3", set()),
        ("7", {"4", "8"}),
    ]


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout()])
@pytest.mark.parametrize("batch", [1, 8])
def test_training_mode(layer, batch):
    with pytest.raises(hemm.HemmError, match=r"(?s)1 \(.*eval\(\)"):
        hemm.convert(nn.Sequential(nn.Linear(4, 4), layer), torch.randn(batch, 4))


@pytest.mark.filterwarnings("error")
def test_relu_on_unscaled_tabular_features(backend_name):
    sizes = torch.logspace(-3, 3, 30)
    data = sizes * (1 + 0.3 * torch.randn(400, 30))
    net = nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2))
    model, client = small(net, data[:1], calibration=data, backend=backend_name)
    assert_matches(model(data), net(data), 0.01)
    assert_matches(client.decrypt(model(client.encrypt(data))), net(data), 0.011)
    with pytest.warns(UserWarning, match="calibrated on only 1 input"):
        small(net, data[:1])


def test_all_unsupported_operators_in_one_error():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential(nn.Conv1d(1, 2, 3), nn.MaxPool1d(2, return_indices=True))

        def forward(self, x):
            values, _ = self.features(x)[0].flatten(1).cummax(1)
            return values.floor()

    places = r"(?s)features\.1 \(EncMaxPool1d\).*positions.*cummax \(Net\), from test_cases.py:\d+.*floor"
    with pytest.raises(hemm.HemmError, match=places):
        hemm.convert(Net(), torch.randn(1, 1, 10))


def test_tiling_over_ciphertexts(backend_name):
    assert_converts(nn.Linear(4097, 10), torch.randn(1, 4097), backend=backend_name)
    client, x, vector = general_client(backend_name), torch.randn(192, 784), torch.randn(784)
    assert_matches(client.decrypt(client.encrypt(x) @ vector), x @ vector)
    assert_converts(lambda x: x @ vector, x, backend=backend_name)


def test_chain_of_encrypted_matrices(backend_name):
    client, matrices = general_client(backend_name), torch.randn(3, 3, 3).unbind()
    a, b, c = client.encrypt(*matrices)
    assert_matches(client.decrypt(a @ b @ c), torch.linalg.multi_dot(matrices))
    assert_converts(lambda a, b, c: a @ b @ c, *matrices, backend=backend_name)


def test_padding_never_leaks(backend_name):
    client = general_client(backend_name)
    assert client.decrypt((client.encrypt(torch.zeros(3, 5)) + 1).sum()).item() == pytest.approx(15)
    assert_converts(lambda x: (x + 1).sum(), torch.zeros(3, 5), backend=backend_name)


def test_any_batch_size(backend_name):
    net, data = mlp(), torch.rand(5000, 6)
    model, client = small(net, data[:1], backend=backend_name)
    for batch in (1, 7, 5000):
        assert_matches(client.decrypt(model(client.encrypt(data[:batch]))), net(data[:batch]))


def test_any_kind_of_tensor(backend_name):
    net, clean = mlp(), torch.randint(-3, 4, (4, 6)).float()
    model, client = small(net, clean.numpy().astype(np.float64), backend=backend_name)
    backwards = clean.numpy()[::-1].copy()[::-1]
    for x in (
        clean.numpy(),
        backwards,
        clean.double(),
        clean.long(),
        clean.T.contiguous().T,
        clean.clone().requires_grad_(),
    ):
        assert_matches(client.decrypt(model(client.encrypt(x))), net(clean))
        assert_matches(general_client().decrypt(general_client().encrypt(x)).float(), clean)


def test_repeated_passes_keep_nothing(backend_name):
    model, client = small(mlp(), torch.randn(1, 6), backend=backend_name)
    cache = model._compiled.cache

    def one_pass():
        x = client.encrypt(torch.zeros(1, 6))
        return weakref.ref(x.store), weakref.ref(model(x).store)

    one_pass()
    cached = dict(cache._entries)
    gc.collect()
    objects = len(gc.get_objects())
    assert not any(reference() for _ in range(200) for reference in one_pass())
    gc.collect()
    assert len(gc.get_objects()) - objects < 100
    assert cached
    assert all(cache._entries[key] is cached[key] for key in cache._entries)


def test_pickle_and_copy(backend_name):
    net, x = mlp(nn.Tanh), torch.randn(20, 6)
    model, client = small(net, x, backend=backend_name)
    encrypted = client.encrypt(x)
    expected = client.decrypt(model(encrypted))
    for duplicate in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert_matches(client.decrypt(duplicate(duplicate(model)(duplicate(encrypted)))), expected)
        assert_matches(client.decrypt(model(duplicate(client.public_keys).encrypt(x))), expected)
        assert duplicate(model.spec) == model.spec


@pytest.mark.parametrize("backend", REAL_BACKENDS)
def test_spawned_process(backend):
    net, x = mlp(), torch.randn(2, 6)
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as server:
        model, client = small(net, x, backend=backend)
        assert_matches(client.decrypt(server.submit(model, client.encrypt(x)).result()), net(x))


def test_another_clients_keys(backend_name):
    model, ours = small(torch.add, (torch.ones(3), torch.ones(3)), backend=backend_name)
    theirs = hemm.Client(model.spec, insecure=True)
    (a, _), (_, b) = (client.encrypt(torch.ones(3), torch.ones(3)) for client in (ours, theirs))
    for misuse in (lambda: theirs.decrypt(a), lambda: a + b, lambda: a * b, lambda: model(a, b)):
        with pytest.raises(hemm.HemmError, match="Key mismatch"):
            misuse()


def test_clients_share_a_model(backend_name):
    net, data = mlp(), torch.randn(16, 1, 6)
    model = hemm.convert(net, data[0], calibration=data[:, 0], security=None, backend=backend_name)
    clients = [hemm.Client(model.spec, insecure=True) for _ in range(2)]

    def infer(i):
        return clients[i % 2].decrypt(model(clients[i % 2].encrypt(data[i])))

    with ThreadPoolExecutor(2) as pool:
        assert_matches(torch.stack(list(pool.map(infer, range(16)))), net(data))
    assert_matches(torch.stack([infer(i) for i in range(16)]), net(data))


def test_wrong_shape_shows_both():
    _, client = small(nn.Conv2d(1, 1, 7, stride=7), torch.rand(1, 1, 28, 28))
    with pytest.raises(hemm.HemmError, match=r"\(784,\).*\(1, 1, 28, 28\)"):
        client.encrypt(torch.rand(784))


@pytest.mark.parametrize(
    "read", [lambda x: x if x > 0 else -x, bool, float, int, np.asarray, lambda x: x.numpy(), lambda x: x.item()]
)
def test_reading_an_encrypted_value(read):
    with pytest.raises(hemm.HemmError, match="which is encrypted"):
        read(general_client().encrypt(torch.ones(1)))
    with pytest.raises(hemm.HemmError, match="which is encrypted"):
        hemm.convert(read, torch.ones(1))


@pytest.mark.parametrize(
    ("options", "reason"), [({"backend": "simulate"}, "does not encrypt"), ({"security": None}, "below 128")]
)
def test_unsafe_spec(options, reason):
    model = hemm.convert(mlp(), torch.randn(1, 6), **options)
    with pytest.raises(hemm.HemmError, match=f"{reason}.*insecure=True"):
        hemm.Client(model.spec)
    with pytest.raises(hemm.HemmError, match=reason):
        hemm.Client(depth=1, bound=1, **options)
    assert hemm.Client(model.spec, insecure=True).spec == model.spec


def test_a_convolution_with_many_outputs():
    layer, x = nn.Conv2d(3, 32, 3, padding=1), torch.randn(1, 3, 32, 32)
    model = hemm.convert(layer, x)
    client = hemm.Client(model.spec)
    assert_matches(client.decrypt(model(client.encrypt(x))), layer(x))


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(300, 300), (300,)), (nn.Conv2d(8, 8, 3, padding=1), (8, 8, 8))]
)
def test_a_large_layer_is_never_written_out(layer, shape, monkeypatch):
    monkeypatch.setattr(candidates, "_LARGEST_UNROLLED", 2**12)  # a smaller one is listed, to look for patches
    monkeypatch.setattr(ImplicitMatrix, "written_out", lambda _: pytest.fail("its entries were listed"))
    net, x = nn.Sequential(layer, nn.SiLU()), torch.randn(99, *shape)
    model, client = small(net, x[:1], calibration=x)
    assert_matches(client.decrypt(model(client.encrypt(x[:1]))), net(x[:1]), 0.02)


@pytest.mark.parametrize("size", [1, 3, 600])
def test_a_vector_as_a_column(size, backend_name):
    x, options = torch.randn(size), {"backend": backend_name, "calibration": 2 * torch.randn(999)}
    assert_converts(lambda v: v.reshape(-1, 1).sigmoid(), x, tolerance=0.02, **options)
