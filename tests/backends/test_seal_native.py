"""SEAL's keys on the native server."""

import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tenseal import sealapi
from torch import nn

import hemm_torch as hemm
from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.seal.backend import SealBackend
from hemm_torch.backends.seal.native import SealNativeBackend
from tests.backends.support import Party, make_parameters
from tests.support import assert_converts, assert_matches, general_client, small

BACKEND = "tenseal+native"


class PublicRing:
    """A native ring without what sees a secret or an input, or draws random numbers."""

    def __init__(self, ring):
        self._ring = ring

    def __getattr__(self, name):
        assert "secret" not in name
        assert name not in ("public_key", "switch_keys", "encode", "encrypt", "encrypt_public", "decrypt")
        return getattr(self._ring, name)


def network(features=12, hidden=7):
    return nn.Sequential(nn.Linear(features, hidden), hemm.nn.EncSquare(), nn.Linear(hidden, 3)).eval()


@settings(max_examples=8)
@given(batch=st.integers(1, 40), features=st.integers(1, 70), hidden=st.integers(1, 30))
def test_a_network_matches_pytorch(batch, features, hidden):
    torch.manual_seed(0)
    assert_converts(network(features, hidden), torch.rand(batch, features), backend=BACKEND)


def test_only_seal_meets_the_secret_and_the_inputs():
    backend = SealNativeBackend(make_parameters())
    backend.ring = PublicRing(backend.ring)
    party = Party(backend)
    values = party.values(2)
    assert isinstance(party.secret, sealapi.SecretKey)
    party.assert_holds(party.encrypt(values), values)
    party.assert_holds(backend.encrypt_public(party.keys, values, party.scale, 2), values)


def test_the_server_runs_no_seal_after_pickling(monkeypatch):
    net, x = network(), torch.rand(2, 12)
    model, client = small(net, x, backend=BACKEND)
    request = pickle.dumps((model, client.encrypt(x)))
    with monkeypatch.context() as patch:
        patch.setattr(SealBackend, "context", property(lambda _: pytest.fail("the server ran SEAL")))
        served, received = pickle.loads(request)
        response = pickle.dumps(served(received))
    assert_matches(client.decrypt(pickle.loads(response)), net(x))


def test_client_and_server_share_only_files(tmp_path):
    net, x = network(), torch.rand(2, 12)
    model, client = small(net, x, backend=BACKEND)
    for name, item in {"model": model, "keys": client.public_keys, "request": client.encrypt(x)}.items():
        hemm.save(item, tmp_path / name)
    request = hemm.load(tmp_path / "request", hemm.load(tmp_path / "keys"))
    hemm.save(hemm.load(tmp_path / "model")(request), tmp_path / "response")
    assert_matches(client.decrypt(hemm.load(tmp_path / "response", client.public_keys)), net(x))


@pytest.mark.parametrize("planned", ["native", BACKEND])
def test_a_tenseal_client_leaves_a_native_model_on_the_native_kernels(planned):
    net, x = nn.Linear(12, 3), torch.rand(1, 12)
    model = hemm.convert(net, x, backend=planned, algorithm="diagonal")
    client = hemm.Client(model.spec, backend="tenseal")
    assert BACKEND in repr(client.public_keys)
    assert_matches(client.decrypt(model(client.encrypt(x))), net(x))


def test_parameters_that_seal_lacks_are_refused_with_the_remedy():
    spec = replace(general_client().spec, parameters=make_parameters(special=(50, 50)), keys=KeyRequest())
    with pytest.raises(hemm.HemmError, match=r"Convert with backend='tenseal\+native'"):
        hemm.Client(spec, backend="tenseal", insecure=True)


def test_general_keys_and_encrypted_weights():
    client, a, b = general_client(BACKEND), torch.rand(3, 4), torch.rand(4, 2)
    assert_matches(client.decrypt(client.encrypt(a) @ client.public_keys.encrypt(b)), a @ b)
    net, x = network(), torch.rand(2, 12)
    model, client = small(net, x, backend=BACKEND, encrypt_weights=True)
    assert_matches(client.decrypt(model.encrypt_weights(client.public_keys)(client.encrypt(x))), net(x))


def test_a_seeded_ciphertext_is_not_handed_to_seal():
    party, other = Party(SealNativeBackend(make_parameters())), Party(NativeBackend(make_parameters()))
    with pytest.raises(hemm.HemmError, match="not made under SEAL's keys"):
        party.decrypt(other.encrypt(other.values(1)))
