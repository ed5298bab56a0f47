"""Whole models, through the real launch code."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch import _native
from hemm_torch.backends.cuda import cache as device_cache
from hemm_torch.backends.cuda import keys as device_keys
from hemm_torch.backends.cuda.backend import CudaBackend
from hemm_torch.backends.cuda.ring import DeviceRing
from hemm_torch.deploy.files import from_bytes, to_bytes
from hemm_torch.runtime import executor
from tests.kernels.bootstrap.test_module import converted, inside
from tests.support import assert_matches, small


@cache
def _cnn():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.SiLU(), nn.Flatten(), nn.Linear(32, 6), nn.Tanh()).eval()
    data = torch.rand(100, 1, 6, 6)
    return net, data, *small(net, data[:4], calibration=data)


@pytest.fixture
def cnn():
    """The network, its data, its model and a new client."""
    net, data, model, _ = _cnn()
    yield net, data, model, hemm.Client(model.spec, insecure=True)
    model.cpu()


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_cnn_gives_the_results_of_the_cpu_from_the_same_files(cuda, cnn):
    net, data, model, client = cnn
    saved, request = to_bytes(model), to_bytes(client.encrypt(data[:4]))
    request = from_bytes(request, from_bytes(to_bytes(client.public_keys)))
    on_the_cpu = client.decrypt(model(request))
    with spy(DeviceRing, "multiply") as multiply:
        result = client.decrypt(from_bytes(to_bytes(model.to("cuda")(request)), client.public_keys))
    assert multiply.called
    assert to_bytes(model) == saved
    assert_matches(result, net(data[:4]), 0.01)
    assert_matches(result, on_the_cpu, 2**-14)


def test_ciphertexts_cross_only_at_the_ends_of_each_pass(cuda, cnn, monkeypatch):
    net, data, model, client = cnn
    monkeypatch.setattr(executor, "_BYTES_IN_A_PASS", 1)
    rows = model.plan.schedules[0].lanes + 1
    request, steps = client.encrypt(data[:rows]), []
    with spy(CudaBackend, "upload") as upload, spy(CudaBackend, "download") as download:
        result = model.cuda()(request, progress=steps.append)
    assert steps == model.plan.steps * 2
    assert (upload.call_count, download.call_count) == (2, 2 + len(result.store.evidence))
    assert_matches(client.decrypt(result), net(data[:rows]), 0.01)


def test_evidence_of_range_and_the_error_report_come_back(cuda):
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).eval()
    data = torch.rand(200, 1).expand(-1, 8) - 0.5
    net[0].weight.data = torch.tensor([4.0, -4.0]).repeat(8, 4) + 0.1
    model, client = small(net, data[:4], calibration=data)
    rows = data[:4].clone()
    rows[2] = torch.tensor([0.1, -0.1]).repeat(4)
    with pytest.raises(hemm.OutOfRange) as caught:
        client.decrypt(model.cuda()(client.encrypt(rows)))
    assert 2 in caught.value.rows
    assert str(hemm.error_report(model, client, data[:4]))


def test_attention_with_a_plain_input(cuda):
    def function(q, k, mask):
        return (q @ k.transpose(-1, -2)) * mask

    q, k, mask = torch.rand(3, 2, 4, 4)
    model, client = small(function, (q, k, hemm.plain(mask)))
    assert_matches(client.decrypt(model.cuda()(*client.encrypt(q, k, hemm.plain(mask)))), function(q, k, mask))


def test_each_model_keeps_its_own_encrypted_weights(cuda):
    net, x = nn.Linear(6, 5), torch.rand(2, 6)
    model, _ = small(net, x, encrypt_weights=True)
    model.cuda()
    for client in (hemm.Client(model.spec, insecure=True) for _ in range(2)):
        hidden = model.encrypt_weights(client.public_keys)
        assert hidden.device == cuda.name
        for _ in range(2):
            assert_matches(client.decrypt(hidden(client.encrypt(x))), net(x))


def test_a_client_may_leave_its_secret_with_seal(cuda):
    net, x = nn.Linear(6, 5), torch.rand(2, 6)
    model, _ = small(net, x)
    client = hemm.Client(model.spec, backend="tenseal", insecure=True)
    assert_matches(client.decrypt(model.cuda()(client.encrypt(x))), net(x))


def test_a_deep_model_bootstraps(cuda):
    net = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.Tanh()))).eval()
    data = torch.randn(200, 8)
    model, client = small(net, data[:1], calibration=data, bootstrap=True)
    assert any(step.bootstraps for step in model.plan.steps)
    assert_matches(client.decrypt(model.cuda()(client.encrypt(data[:1]))), net(data[:1]), 0.02)


def test_layers_run_inside_bootstraps(cuda):
    model, net, data = converted(24, 40, 16)
    client = hemm.Client(model.spec, insecure=True)
    assert inside(model)
    assert_matches(client.decrypt(model.cuda()(client.encrypt(data[:16]))), net(data[:16]), 2**-6)


def test_threads_serve_several_clients_at_once(cuda, cnn):
    net, data, model, client = cnn
    clients = [client, client, hemm.Client(model.spec, insecure=True)]
    model.cuda()
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda own: own.decrypt(model(own.encrypt(data[:4]))), clients):
            assert_matches(result, net(data[:4]), 0.01)


def sent(model, client, x):
    """Runs a call, and returns its result, and how many keys and batches of weights it has sent to the device."""
    with (
        mock.patch.object(device_keys, "export_switch_key", wraps=_native.export_switch_key) as keys,
        spy(DeviceRing, "encode_periods") as weights,
    ):
        return client.decrypt(model(client.encrypt(x))), keys.call_count, weights.call_count


def test_keys_and_weights_stay_while_they_fit_and_stream_otherwise(cuda, cnn, monkeypatch):
    net, data, model, client = cnn
    model.cuda()
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "free_bytes", lambda: 0)
        (result, *streamed), (_, *again) = (sent(model, client, data[:4]) for _ in range(2))
    assert_matches(result, net(data[:4]), 0.01)
    (_, keys, weights), (result, *later) = (sent(model, client, data[:4]) for _ in range(2))
    assert_matches(result, net(data[:4]), 0.01)
    assert again == streamed
    assert keys == len(model.spec.keys.rotations) + 1 < streamed[0]
    # The masks of a range check are encoded on every call.
    assert later[0] == 0
    assert later[1] < weights == streamed[1]


def test_earlier_clients_give_way_and_memory_comes_back(host, cnn, monkeypatch):
    _, data, model, first = cnn
    monkeypatch.setattr(device_cache, "_SPARE_SHARE", 1)
    sent(model.cuda(), first, data[:4])
    gc.collect()
    before, second = host.free_bytes(), hemm.Client(model.spec, insecure=True)
    count = sent(model, second, data[:4])[1]
    size = before - host.free_bytes()
    del second
    gc.collect()
    assert host.free_bytes() == before

    # Room for the keys of two clients, and most of a third.
    monkeypatch.setattr(device_keys, "_SPARE_SHARE", (before - 1.9 * size) / host.total_bytes)
    second, third = (hemm.Client(model.spec, insecure=True) for _ in range(2))
    calls = [sent(model, client, data[:4])[1] for client in (second, first, third, first, third, second)]
    assert calls == [count, 0, count, 0, 0, count]


def test_a_lack_of_memory_is_a_clear_error_that_frees_the_device(host, cnn):
    net, data, model, client = cnn
    _, keys, weights = sent(model.cuda(), client, data[:4])
    with (
        mock.patch.object(DeviceRing, "rescale", side_effect=torch.cuda.OutOfMemoryError),
        pytest.raises(hemm.HemmError, match="cuda:0 ran out of memory"),
    ):
        model(client.encrypt(data[:4]))
    result, *again = sent(model, client, data[:4])
    assert again == [keys, weights]
    assert_matches(result, net(data[:4]), 0.01)


def test_no_secret_can_reach_the_device(cnn):
    *_, client = cnn
    ring, secret = client.public_keys.evaluator.backend.ring, client._secret
    for name in ("generate_keys", "encrypt", "decrypt", "read_secret", "write_secret"):
        assert not hasattr(CudaBackend, name)
    for export in (_native.export_ciphertext, _native.export_switch_key):
        with pytest.raises(TypeError, match="SecretKey"):
            export(ring, secret, torch.zeros(1).double().numpy())
