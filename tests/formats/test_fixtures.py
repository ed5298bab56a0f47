"""Files that an earlier release wrote still open, and still compute what they did."""

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.formats.container import VERSION
from tests.formats.support import FIXTURES
from tests.support import assert_matches, needs_openfhe

FOLDERS = [FIXTURES / str(version) for version in range(1, VERSION + 1)]
CASES = [
    pytest.param(path, id=f"{folder.name}-{path.stem}", marks=[needs_openfhe] * ("openfhe" in path.stem))
    for folder in FOLDERS
    for path in sorted(folder.glob("*.secret"))
]


@pytest.mark.parametrize("path", CASES)
def test_a_saved_model_serves_saved_and_new_clients(path):
    if "paillier" in path.stem:
        pytest.importorskip("phe")
    client, model = hemm.Client.load_secret(path), hemm.load(path.with_suffix(".model"))
    call = hemm.load(path.with_suffix(".tensors"), client.public_keys)
    answers = [call["answer"], model(call["request"]), model(client.encrypt(*call["inputs"]))]
    for answer in answers:
        assert_matches(client.decrypt(answer), call["expected"], 0.01)
    if path.stem != "encrypted-weights":
        other = hemm.Client(model.spec, insecure=True)
        assert_matches(other.decrypt(model(other.encrypt(*call["inputs"]))), call["expected"], 0.01)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_saved_spec_and_saved_keys_suit_their_model(folder):
    spec, keys, model = (hemm.load(folder / f"masked.{kind}", kind=kind) for kind in ("spec", "keys", "model"))
    assert spec == keys.spec == model.spec
    assert spec.fingerprint == keys.spec.fingerprint == model.spec.fingerprint
    call, client = hemm.load(folder / "masked.tensors", keys), hemm.Client.load_secret(folder / "masked.secret")
    assert_matches(client.decrypt(model(keys.encrypt(*call["inputs"], insecure=True))), call["expected"], 0.01)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_saved_hybrid_server_answers(folder):
    server, x = hemm.load(folder / "hybrid.model"), torch.rand(2, 3)
    assert server.specs == hemm.load(folder / "hybrid.spec")
    model = hemm.hybrid(nn.Sequential(nn.Linear(3, 2), nn.Softmax(1)), x, layers="0", server=server, security=None)
    assert_matches(model(x), (x @ torch.arange(6.0).reshape(2, 3).T / 6 + torch.tensor([1.0, -1.0])).softmax(1))
