"""Distributed models, on a local cluster of two workers."""

import ipaddress
import os
import signal
from contextlib import suppress
from dataclasses import fields

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.model.compiled import Compiled
from tests.support import ALGORITHMS, allow_coefficients_at_any_size, assert_matches, in_coefficients, small

ray = pytest.importorskip("ray")

from hemm_torch.deploy.ray import model as distributed  # noqa: E402
from hemm_torch.deploy.ray import parcel  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with hemm.ray.local_cluster(2):
        yield


@pytest.fixture
def seven_workers(monkeypatch):
    """Work is then cut for seven, though two do it."""
    monkeypatch.setattr(distributed, "_workers", lambda _: 7)


def uniform(*shape):
    return 2 * torch.rand(shape, dtype=torch.float64) - 1


def converted(**options):
    net = nn.Sequential(nn.Linear(6, 5), nn.SiLU(), nn.Linear(5, 3)).double()
    return net, *small(net, uniform(4, 6), calibration=uniform(300, 6), tolerance=1e-3, **options)


def blocks(model, count):
    """The rows that fill that many, in the packing for large batches."""
    return int(count * max(packing.lanes for packing in model.spec.packings))


def test_a_batch_matches_pytorch(backend_name):
    net, model, client = converted(backend=backend_name)
    x, spread = uniform(blocks(model, 2.6), 6), hemm.ray.distribute(model)
    assert_matches(client.decrypt(spread(client.encrypt(x))), net(x), 0.01)
    assert spread.traffic.tasks > 1


@pytest.mark.usefixtures("seven_workers")
@pytest.mark.parametrize("scheme", ["bfv", "elgamal", "paillier"])
def test_exact_schemes_stay_exact(scheme):
    weights, x = torch.randint(-9, 9, (5, 3)), torch.randint(-9, 9, (23, 5))
    model, client = small(lambda x: x @ weights, x[:2], calibration=x, scheme=scheme)
    x, spread = x[torch.arange(blocks(model, 3) + 1) % 23], hemm.ray.distribute(model)
    assert client.decrypt(spread(client.encrypt(x))).equal(x @ weights)
    assert spread.traffic.tasks > 1


@pytest.mark.usefixtures("seven_workers")
def test_the_evidence_of_all_parts_comes_back():
    x = torch.randn(300, 1) + 0.1 * torch.randn(300, 2)
    model, client = small(lambda x: ((x[:, :1] - x[:, 1:]).tanh(), x + 1), x[:1], calibration=x)
    low, high = next(step.range for step in model.plan.steps if step.degree)
    x, spread = x[torch.arange(blocks(model, 3) + 1) % 300], hemm.ray.distribute(model)
    x[-1] = torch.tensor([0.5, -0.5]) * (high + (high - low) / 8)
    with pytest.raises(hemm.OutOfRange) as caught:
        client.decrypt(spread(client.encrypt(x)))
    assert caught.value.rows == [len(x) - 1]
    assert spread.traffic.tasks > 1


@pytest.mark.usefixtures("seven_workers")
@pytest.mark.parametrize(("whole", "rest"), [(0, 1), (0, 2), (1, 1), (3, 0), (9, 5)])
def test_structures_and_plain_inputs_keep_their_rows(whole, rest):
    """The batch is not the first dimension, and an item's three rows straddle the blocks."""
    layer = nn.Linear(6, 4).double()

    def function(x, y, shift):
        return {"sum": layer(x) + y, "parts": (layer(x).transpose(0, 1).squeeze(), None), "shifted": y + shift}

    def inputs(size):
        return uniform(3, size, 6), uniform(3, size, 4), uniform(3, size, 4)

    x, y, shift = inputs(2)
    model, client = small(function, (x, y, hemm.plain(shift)), calibration=inputs(200), batch_dim=1)
    x, y, shift = inputs(blocks(model, whole) + rest)
    spread = hemm.ray.distribute(model)
    torch.testing.assert_close(
        client.decrypt(spread(*client.encrypt(x, y, shift))), function(x, y, shift), rtol=0, atol=0.01
    )
    assert (spread.traffic.tasks > 1) == (whole > 0)


def test_a_model_without_a_batch():
    a, b = uniform(3, 4), uniform(4, 2)
    model, client = small(torch.matmul, (a, b))
    assert_matches(client.decrypt(hemm.ray.distribute(model)(*client.encrypt(a, b))), a @ b)


def test_encrypted_weights_serve_their_own_client_only():
    net, model, client = converted(encrypt_weights=True)
    model, x = model.encrypt_weights(client.public_keys), uniform(blocks(model, 2), 6)
    spread = hemm.ray.distribute(model)
    with pytest.raises(hemm.HemmError, match="Key mismatch"):
        spread(hemm.Client(model.spec, insecure=True).encrypt(x))
    assert_matches(client.decrypt(spread(client.encrypt(x))), net(x), 0.01)


@pytest.mark.usefixtures("seven_workers")
class TestTiles:
    """The insecure ring of these products has degree 64."""

    @pytest.fixture(autouse=True)
    def _at_any_size(self, monkeypatch):
        allow_coefficients_at_any_size(monkeypatch)

    def check(self, function, example, inputs, **options):
        model, client = small(function, example, **options)
        assert in_coefficients(model.spec)
        spread, request = hemm.ray.distribute(model), client.encrypt(*inputs)
        result = client.decrypt(spread(request))
        assert_matches(result, function(*inputs), 2**-8)
        assert_matches(result, client.decrypt(model(request)), 2**-10)
        assert spread.traffic.tasks > 1

    @pytest.mark.parametrize("algorithm", ALGORITHMS)
    @pytest.mark.parametrize("rlwe_only", [False, True])
    def test_a_layer(self, algorithm, rlwe_only):
        layer, example = nn.Linear(20, 37).double(), (uniform(30, 20),)
        self.check(layer, example, [uniform(270, 20)], algorithm=algorithm, rlwe_only=rlwe_only)

    def test_packed_rows_stay_whole(self):
        layer, x = nn.Linear(20, 37).double(), uniform(5, 20)
        model, client = small(layer, x, algorithm="packed-rows")
        assert_matches(client.decrypt(hemm.ray.distribute(model)(client.encrypt(x))), layer(x), 2**-8)

    @pytest.mark.parametrize("algorithm", ["blas", "blas-shared-a", "blas-mlwe", "blas-precomputed"])
    def test_a_single_block_is_cut_by_columns(self, algorithm):
        weights, x = uniform(70, 90), uniform(90, 5)
        self.check(lambda x: weights @ x, (x,), [x], algorithm=algorithm, batch_dim=None)

    @pytest.mark.parametrize("algorithm", ["blas-transpose", "blas-rgsw"])
    @pytest.mark.parametrize("stack", [(), (3,)])
    def test_two_ciphertexts(self, algorithm, stack):
        a, b = uniform(*stack, 140, 70), uniform(*stack, 70, 130)
        self.check(torch.matmul, (a, b), [a, b], algorithm=algorithm)

    @pytest.mark.parametrize("algorithm", ["blas", "blas-rgsw"])
    def test_a_plain_input(self, algorithm):
        a, b = uniform(70, 90), uniform(90, 80)
        self.check(torch.matmul, (a, hemm.plain(b)), [a, b], algorithm=algorithm)


@pytest.mark.usefixtures("seven_workers")
def test_the_model_and_each_clients_keys_are_sent_once():
    _, model, first = converted()
    second, spread = hemm.Client(model.spec, insecure=True), hemm.ray.distribute(model)
    x = uniform(blocks(model, 7), 6)
    setup_bytes = []
    for client in (first, second, first, second):
        client.decrypt(spread(client.encrypt(x)))
        setup_bytes.append(spread.traffic.setup_bytes)

    keys, traffic = first.public_keys.nbytes, spread.traffic
    assert setup_bytes[1] - setup_bytes[0] == pytest.approx(keys, rel=0.05)
    assert setup_bytes[1] == setup_bytes[3]
    assert traffic.sent_bytes == pytest.approx(4 * first.encrypt(x).nbytes, rel=0.2)
    assert traffic.tasks == 28
    # Three things on each of two workers, with room for a process that Ray replaces.
    assert 3 <= traffic.loads <= 12


def test_no_secret_is_sent(monkeypatch):
    _, model, client = converted()
    sent, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda contents: sent.append(contents) or put(contents))
    hemm.ray.distribute(model)(client.encrypt(uniform(8, 6)))

    data = b"".join(x.data for x in sent)
    assert type(client.public_keys.evaluator.request).__name__.encode() in data
    assert b"Secret" not in data
    assert b"Client" not in data
    with pytest.raises(hemm.HemmError, match="holds the secret key"):
        parcel.Parcel.of([client])


def dying(model, should_die):
    """The model, whose worker kills itself after the first step of a task if `should_die` says so."""

    class Dying(Compiled):
        def run(self, values):
            return super().run(values, lambda _: should_die() and os.kill(os.getpid(), signal.SIGKILL))

    executor = model._compiled
    return hemm.EncryptedModel(None, Dying(*(getattr(executor, field.name) for field in fields(executor))))


def test_a_killed_workers_task_is_run_again(tmp_path):
    def for_the_first_time():
        try:
            (tmp_path / "killed").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    net, model, client = converted()
    x, reports = uniform(blocks(model, 2), 6), []
    spread = hemm.ray.distribute(dying(model, for_the_first_time))
    result = spread(client.encrypt(x), progress=lambda *report: reports.append(report))
    assert (tmp_path / "killed").exists()
    assert_matches(client.decrypt(result), net(x), 0.01)
    assert reports == [(1, 2), (2, 2)]


def test_giving_up_is_an_error():
    _, model, client = converted()
    with pytest.raises(hemm.HemmError, match=r"lost with its worker .* retries=0"):
        hemm.ray.distribute(dying(model, lambda: True), retries=0)(client.encrypt(uniform(1, 6)))


def test_refusals():
    x = uniform(8, 6)
    model, client = small(lambda x, y: x + y, (x, hemm.plain(x)))
    spread = hemm.ray.distribute(model)
    with pytest.raises(hemm.HemmError, match="Only encrypted inputs"):
        spread(x, x)
    with pytest.raises(hemm.HemmError, match="was not encrypted as this input"):
        spread(client.encrypt(x, x)[0][:4], x[:4])
    with pytest.raises(hemm.HemmError, match=r"^What the model computes from its plain inputs"):
        spread(*client.encrypt(x, 1000 * x))
    with pytest.raises(hemm.HemmError, match="no machine of the cluster has more than 2 CPUs"):
        hemm.ray.distribute(model, threads=3)
    with pytest.raises(hemm.HemmError, match="not a Client"):
        hemm.ray.distribute(client)
    with pytest.raises(hemm.HemmError, match="running already"), hemm.ray.local_cluster():
        pass


def test_no_cluster_is_started_unasked(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(hemm.HemmError, match="Ray is not running"):
        hemm.ray.distribute(converted()[1])


def test_the_local_cluster_stays_on_loopback():
    import psutil  # Ray brings its own

    hosts, arguments = set(), []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            hosts |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
            arguments += process.cmdline()
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    assert not any(part.endswith("dashboard.py") for part in arguments)
