"""The security rules above the backends."""

import copy
import gc
import pickle
from dataclasses import replace
from types import FunctionType, ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.core.parameters import find_primes
from hemm_torch.deploy.files import from_bytes, to_bytes
from tests.support import REAL_BACKENDS, assert_matches, general_client, needs_openfhe, small


def net():
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def keep_input(module, inputs):
    module.last_input = inputs


def reachable(root):
    """Every object that `root` refers to, other than through code."""
    seen, pending = {}, [root]
    while pending:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen[id(item)] = item
            pending += gc.get_referents(item)
    return seen


@pytest.mark.parametrize("backend", REAL_BACKENDS)
def test_the_server_cannot_reach_a_secret_and_never_decrypts(backend, monkeypatch):
    x = torch.randn(20, 6)
    model, client = small(net(), x, backend=backend)
    encrypted = client.encrypt(x)
    monkeypatch.setattr(type(client.public_keys.evaluator.backend), "decrypt", None)
    server_side = reachable([model, model.spec, client.public_keys, encrypted, model(encrypted)])
    assert id(client._secret) in reachable(client)
    assert id(client._secret) not in server_side
    assert id(client) not in server_side


def test_a_client_cannot_be_pickled_or_copied():
    for duplicate in (
        pickle.dumps,
        copy.copy,
        copy.deepcopy,
        lambda client: pickle.dumps({"inside": [client.decrypt]}),
    ):
        with pytest.raises(hemm.HemmError, match="secret key"):
            duplicate(general_client())


def test_no_calibration_value_is_kept_and_no_weight_is_in_the_spec():
    network, data = net(), torch.randn(20, 6).double()
    network.register_forward_pre_hook(keep_input)
    model, _ = small(network, data[:2], calibration=data)

    def holds(blob, values):
        return any(
            np.array(value, order).tobytes() in blob for value in values.flatten().tolist() for order in ["<d", ">d"]
        )

    assert holds(pickle.dumps(model), network[0].weight)
    assert not holds(pickle.dumps(model), torch.cat([data.flatten(), network[0](data).flatten()]))
    assert not holds(pickle.dumps(model.spec), torch.cat([weight.flatten() for weight in network.parameters()]))
    low, high = small(network, data, margin=0)[0].spec.inputs[0].allowed
    assert low < data.min() < data.max() < high


def test_ciphertexts_look_the_same_for_any_data():
    data = torch.randn(20, 6)
    model, client = small(net(), data)

    def appearance(x):
        return x.nbytes, x.levels_left, x.store.unit, x.store.bound, x.store.rows, x.origin

    first, second = client.encrypt(data), client.encrypt(torch.zeros(20, 6))
    assert appearance(first) == appearance(second)
    assert appearance(model(first)) == appearance(model(second))


@pytest.mark.parametrize("backend", REAL_BACKENDS)
def test_the_torch_seed_has_no_effect(backend):
    def ciphertext():
        torch.manual_seed(0)
        client = hemm.Client(depth=0, bound=1, backend=backend)
        return client.encrypt(torch.zeros(4)).ciphertext_bytes(0)

    first, second = ciphertext(), ciphertext()
    # Both ends hold headers. The residues lie between them.
    assert first[-2000:-1000] != second[-2000:-1000]


def test_a_spec_is_not_trusted():
    spec = hemm.convert(nn.Linear(4, 4), torch.randn(1, 4)).spec
    parameters = spec.parameters
    with pytest.raises(hemm.HemmError, match="below 256-bit"):
        hemm.Client(spec, security=256)
    with pytest.raises(hemm.HemmError, match="does not encrypt"):
        hemm.Client(spec, backend="simulate")
    # Special primes count toward the limit like any other.
    widened = replace(parameters, special=(*parameters.special, *find_primes(parameters.ring_degree, [49])))
    with pytest.raises(hemm.HemmError, match="below 128-bit"):
        hemm.Client(replace(spec, parameters=widened))
    with pytest.raises(hemm.HemmError, match="prime"):
        hemm.Client(replace(spec, parameters=replace(parameters, base=(2**20,))))
    with pytest.raises(hemm.HemmError, match="asks for keys"):
        hemm.Client(replace(spec, keys=KeyRequest({1: 99})))


def test_a_client_may_choose_seal_for_a_native_spec():
    layer, x = nn.Linear(4, 4), torch.randn(1, 4)
    model = hemm.convert(layer, x)
    client = hemm.Client(model.spec, backend="tenseal")
    assert_matches(client.decrypt(model(client.encrypt(x))), layer(x))


@pytest.mark.parametrize("backend", REAL_BACKENDS)
@pytest.mark.parametrize("bound", [1e-3, 100.0, 1e9])
def test_general_keys_are_secure_and_precise(bound, backend):
    client, x = hemm.Client(depth=2, bound=bound, backend=backend), torch.rand(3, 4).double() * bound
    assert client.spec.parameters.security >= 128
    assert_matches(client.decrypt(client.encrypt(x).mean(0) * 0.5), x.mean(0) * 0.5, 1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"depth": 2}, {"depth": -1, "bound": 1}, {"depth": 1, "bound": 0}, {"depth": 99, "bound": 1}]
)
def test_bad_general_keys_are_refused(options):
    with pytest.raises(hemm.HemmError, match=r"depth|bound"):
        hemm.Client(**options)


@pytest.mark.parametrize("options", [{"backend": "simulate"}, {"security": None}])
def test_insecure_public_keys_from_a_file_encrypt_only_if_asked_to(options):
    model = hemm.convert(torch.neg, x := torch.rand(1, 4), **options)
    client = hemm.Client(model.spec, insecure=True)
    keys = from_bytes(to_bytes(client.public_keys))
    with pytest.raises(hemm.HemmError, match="insecure=True"):
        keys.encrypt(x)
    assert_matches(client.decrypt(model(keys.encrypt(x, insecure=True))), -x)


def test_weights_are_not_encrypted_under_keys_that_only_claim_to_suit():
    model = hemm.convert(torch.nn.Linear(4, 2), torch.rand(1, 4), encrypt_weights=True)
    keys = hemm.Client(model.spec, backend="simulate", insecure=True).public_keys
    with pytest.raises(hemm.HemmError, match="would not protect"):
        model.encrypt_weights(keys)


@needs_openfhe
def test_openfhe_adds_noise_on_decryption():
    client = general_client("openfhe")
    encrypted = client.encrypt(x := torch.rand(500, dtype=torch.float64))
    first, second = client.decrypt(encrypted), client.decrypt(encrypted)
    assert 0.5 < (first - second).std() / (first - x).std() < 1.5
