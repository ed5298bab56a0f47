"""Files appear whole, and a secret key is guarded."""

import os
import stat
import tracemalloc

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.deploy.files import to_bytes
from hemm_torch.formats import container
from tests.support import assert_matches, general_client, needs_openfhe, small


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "native"},
        {"backend": "tenseal"},
        {"backend": "tenseal+native"},
        {"backend": "simulate"},
        {"scheme": "bfv"},
        {"scheme": "elgamal"},
        {"scheme": "elgamal", "curve": "p256"},
        {"scheme": "paillier"},
        {"algorithm": "blas-precomputed"},
        {"algorithm": "blas-shared-a", "rlwe_only": True},
        *(
            pytest.param({"scheme": scheme, "backend": "openfhe"}, marks=needs_openfhe)
            for scheme in ("ckks", "bfv", "bgv")
        ),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_restored_client_is_the_same_client(options, tmp_path):
    x, weights = torch.randint(-9, 10, (3, 4)).double(), torch.randint(-9, 10, (4, 2)).double()
    model, client = small(lambda x: x @ weights, x, **options)
    client.save_secret(tmp_path / "secret")
    restored = hemm.Client.load_secret(tmp_path / "secret")
    assert_matches(restored.decrypt(model(client.encrypt(x))), x @ weights)
    assert_matches(client.decrypt(model(restored.encrypt(x))), x @ weights)
    secret = client.public_keys.evaluator.backend.write_secret(client._secret)
    assert secret in (tmp_path / "secret").read_bytes()
    assert secret not in to_bytes(client.public_keys)


def test_seal_reads_its_secret_without_a_file_in_memory(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    client, x = general_client("tenseal", depth=0), torch.rand(3)
    client.save_secret(tmp_path / "secret")
    assert_matches(hemm.Client.load_secret(tmp_path / "secret").decrypt(client.encrypt(x)), x)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_secret_is_private_and_never_overwritten_unasked(tmp_path, monkeypatch, has_links):
    def no_link(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    client, other, path = general_client(depth=0), general_client(depth=1), tmp_path / "secret"
    client.save_secret(path)
    before = path.read_bytes()
    with pytest.raises(hemm.HemmError, match="secret exists already"):
        other.save_secret(path)
    with pytest.raises(hemm.HemmError, match="holds a secret key, which would be lost"):
        hemm.save(client.public_keys, path)
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (before, 0o600)

    path.chmod(0o644)
    other.save_secret(path, overwrite=True)
    assert (hemm.Client.load_secret(path).spec, stat.S_IMODE(path.stat().st_mode)) == (other.spec, 0o600)
    assert list(tmp_path.iterdir()) == [path]


def test_a_secret_that_appears_during_the_write_survives(tmp_path, monkeypatch):
    path = tmp_path / "secret"
    monkeypatch.setattr(os, "fsync", lambda _: path.write_text("another's"))
    with pytest.raises(hemm.HemmError, match="exists already"):
        general_client(depth=0).save_secret(path)
    assert path.read_text() == "another's"


def test_only_the_two_methods_touch_a_secret(tmp_path):
    client, path = general_client(depth=0), tmp_path / "file"
    hybrid = hemm.hybrid(nn.Sequential(nn.Linear(2, 2)), torch.rand(1, 2), layers="0", security=None)
    for holder, cause in [(client, "secret"), (hybrid, "secret"), ([client], "cannot be saved")]:
        with pytest.raises(hemm.HemmError, match=cause):
            hemm.save(holder, path)
    assert not path.exists()
    hemm.save(client.public_keys, path)
    with pytest.raises(hemm.HemmError, match="holds public keys, not a secret key"):
        hemm.Client.load_secret(path)
    client.save_secret(path, overwrite=True)
    with pytest.raises(hemm.HemmError, match=r"Client\.load_secret"):
        hemm.load(path)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    hemm.save([1], path := tmp_path / "file")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(hemm.HemmError, match="file cannot be written: No space left"):
        hemm.save([2], path)
    assert (hemm.load(path), list(tmp_path.iterdir())) == ([1], [path])


def test_a_link_is_followed(tmp_path):
    (link := tmp_path / "link").symlink_to("target")
    hemm.save([1], link)
    assert (link.is_symlink(), hemm.load(tmp_path / "target")) == (True, [1])


def test_paths_that_are_no_files(tmp_path):
    for path, cause in [(tmp_path, "not a regular file"), (tmp_path / "no" / "file", "No such"), (3, "is a int")]:
        with pytest.raises(hemm.HemmError, match=cause):
            hemm.save([1], path)
        with pytest.raises(hemm.HemmError, match=cause):
            hemm.load(path)


def test_keys_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_RUN_BYTES", 2**16)
    keys, path = general_client().public_keys, tmp_path / "keys"
    tracemalloc.start()
    try:
        hemm.save(keys, path)
        hemm.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3
