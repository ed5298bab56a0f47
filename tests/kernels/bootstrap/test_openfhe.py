import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import hemm_torch as hemm
from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.backends.openfhe.library import library
from hemm_torch.backends.openfhe.recipe import raising_primes
from hemm_torch.backends.registry import open_backend
from hemm_torch.core import noise
from hemm_torch.core.parameters import MODULUS_LIMITS, SPARSE_LIMITS
from hemm_torch.kernels.bootstrap.method import BootstrapRequest
from hemm_torch.kernels.bootstrap.openfhe import OpenFheBootstrapper
from hemm_torch.kernels.cost import needed_keys, works_of
from tests.compiler.test_bootstrapped_models import assert_matches, bootstraps, converted, deep
from tests.kernels.bootstrap.test_native import bootstrapped, decrypted, distorted, periodic
from tests.support import needs_openfhe

pytestmark = [needs_openfhe, pytest.mark.usefixtures("_own_noise_only")]


@cache
def keyed(ring, period, scale_bits=44):
    bootstrapper = OpenFheBootstrapper(
        OpenFheBootstrapper.design(BootstrapRequest(ring, 10**6, period, 2, scale_bits, 0))
    )
    backend = open_backend("openfhe", bootstrapper.parameters)
    request = needed_keys(backend.parameters, works_of(bootstrapper.program(1), backend))
    secret, keys = backend.generate_keys(request)
    return bootstrapper, Evaluator(backend, keys, request), secret


def as_json(key):
    return json.loads(library().Serialize(key, library().JSON))["value0"]["ptr_wrapper"]["data"]


@pytest.mark.parametrize("bound", [0.05, 1, 7.5, 512, 3000])
@pytest.mark.parametrize(("period", "count", "spare_levels"), [(1, 1, 0), (32, 2, 1), (128, 1, 0)])
def test_slots_come_back_at_the_exit_level(period, count, spare_levels, bound):
    bootstrapper, evaluator, secret = keyed(256, period)
    slots = bound * periodic(count, period, 128)
    y = bootstrapped(
        bootstrapper, evaluator, evaluator.encrypt(slots, bootstrapper.entry_level(bound) + spare_levels), bound
    )
    assert y.level == 3
    assert np.abs(decrypted(evaluator, secret, evaluator.read(evaluator.write(y))) - slots).max() < bound * 2**-16


@pytest.mark.parametrize(("ring", "period"), [(256, 64), (1024, 512), (4096, 2048)])
@pytest.mark.parametrize("equal_slots", [False, True])
def test_it_is_as_precise_as_predicted(ring, period, equal_slots):
    bootstrapper, evaluator, secret = keyed(ring, period)
    slots = np.full((1, ring // 2), 1.5) if equal_slots else periodic(1, period, ring // 2) / 8
    errors = (
        decrypted(evaluator, secret, bootstrapped(bootstrapper, evaluator, evaluator.encrypt(slots, 1), 1.0)) - slots
    )
    predicted = distorted(bootstrapper, slots, np.random.default_rng(0)) - slots
    assert np.abs(errors).max() < 2**-12
    assert abs(np.log2(np.linalg.norm(errors) / np.linalg.norm(predicted))) < 2


@pytest.mark.parametrize(
    ("ring", "period", "scale_bits"), [(256, 1, 44), (256, 32, 44), (256, 128, 33), (1024, 128, 44), (1024, 512, 44)]
)
def test_keys_travel_and_have_their_predicted_size(ring, period, scale_bits):
    bootstrapper, evaluator, secret = keyed(ring, period, scale_bits)
    size = sum(map(len, evaluator.backend.write_keys(evaluator.keys)))
    assert size == pytest.approx(evaluator.backend.key_size(evaluator.request), rel=0.03)
    copy, slots = pickle.loads(pickle.dumps(evaluator)), periodic(1, period, ring // 2)
    assert np.allclose(
        decrypted(copy, secret, bootstrapped(bootstrapper, copy, copy.encrypt(slots, 1), 1.0)), slots, atol=1e-4
    )


def test_the_secret_and_the_masks_of_encryptions_are_uniform():
    _, evaluator, secret = keyed(4096, 2048)
    limb = as_json(secret)["s"]["v"][0]["v"]["ptr_wrapper"]["data"]
    # Parseval's identity, as the reversed transform is that of the conjugate.
    weight = sum(x * y for x, y in zip(limb["v"], reversed(limb["v"]), strict=True)) % limb["m"]["v"] / 4096
    assert weight == pytest.approx(4096 * 2 / 3, rel=0.07)
    errors = evaluator.backend.decrypt(secret, evaluator.encrypt(np.zeros((8, 2048)), 0).items, 1.0)
    expected = noise.public_encryption(evaluator.parameters, evaluator.backend.traits)
    assert errors.std() == pytest.approx(expected, rel=0.12)


def test_the_key_under_the_sparse_secret_is_as_small_as_the_security_check_assumes():
    _, evaluator, _ = keyed(256, 1)
    (key,) = (x["value"]["ptr_wrapper"]["data"] for x in as_json(evaluator.keys.rotations) if x["key"] == 2 * 256 - 4)
    primes = [limb["v"]["ptr_wrapper"]["data"]["m"]["v"] for part in key["bk"] for limb in part["v"]]
    assert tuple(primes) == raising_primes(evaluator.parameters)
    assert sum(prime.bit_length() for prime in primes) <= SPARSE_LIMITS[65536]


def test_only_the_largest_ring_is_secure():
    parameters = converted(20, backend="openfhe", security=128, memory_bytes=32e9).plan.parameters
    assert (parameters.method, parameters.ring_degree, parameters.security) == ("openfhe", 65536, 128)
    assert parameters.modulus_bits <= MODULUS_LIMITS[128][65536]
    assert replace(parameters, base=parameters.special[:1], rescaling=()).security is None
    assert replace(parameters, ring_degree=32768, rescaling=()).security is None


def test_misuse_is_refused():
    bootstrapper, evaluator, _ = keyed(256, 1)
    parameters, backend, request = bootstrapper.parameters, evaluator.backend, evaluator.request
    reordered = replace(parameters, rescaling=parameters.rescaling[:3] + parameters.rescaling[:2:-1])
    with pytest.raises(hemm.HemmError, match="do not suit bootstrapping"):
        OpenFheBootstrapper(reordered)
    for name, unfit in [("openfhe", reordered), ("native", parameters)]:
        with pytest.raises(hemm.HemmError, match="cannot run these parameters"):
            open_backend(name, unfit)
    with pytest.raises(hemm.HemmError, match="other keys than bootstrapping takes"):
        backend.generate_keys(replace(request, rotations={1: 2}))
    public, relinearization, rotations = backend.write_keys(evaluator.keys)
    prime = raising_primes(parameters)[1].to_bytes(8, "little")
    with pytest.raises(hemm.HemmError, match="damaged"):
        backend.read_keys([public, relinearization, rotations.replace(prime, bytes(8))], request)
    other = keyed(256, 32)[1]
    with pytest.raises(hemm.HemmError, match="other parameters"):
        backend.read_keys(other.backend.write_keys(other.keys), request)


def test_a_deep_model_bootstraps_unasked_and_matches():
    (net, inputs), model = deep(20), converted(20, backend="openfhe")
    assert len(bootstraps(model)) > 1
    assert_matches(model, net, inputs[:2])
    assert torch.allclose(model.emulate(inputs), net(inputs.double()).float(), atol=1e-3)


def test_it_survives_files(tmp_path):
    (net, inputs), model = deep(4), converted(4, backend="openfhe", bootstrap=True)
    client = hemm.Client(model.spec, insecure=True)
    client.save_secret(tmp_path / "secret")
    for name, item in {"model": model, "keys": client.public_keys, "x": client.encrypt(inputs[:1])}.items():
        hemm.save(item, tmp_path / name)
    # In another process, whose context has made no key and whose plaintexts the client never had.
    script = "import hemm_torch as h; h.save(h.load('model')(h.load('x', h.load('keys'))), 'y')"
    environment = {**os.environ, "PYTHONPATH": str(Path(hemm.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    client = hemm.Client.load_secret(tmp_path / "secret")
    assert torch.allclose(client.decrypt(hemm.load(tmp_path / "y", client.public_keys)), net(inputs[:1]), atol=1e-3)
