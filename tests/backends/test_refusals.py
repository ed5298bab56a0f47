"""What the backends and their registry refuse."""

import numpy as np
import pytest

from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.openfhe.ckks import OpenFheCkks
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.registry import backend_type, open_backend
from hemm_torch.backends.seal.ckks import SealCkks
from hemm_torch.backends.simulate import Simulator
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Matrix
from tests.backends.support import Party, make_parameters
from tests.support import needs_openfhe

PARAMETERS = make_parameters(base=(46,))
ONES = np.ones((1, PARAMETERS.slots))
OPENFHE = pytest.param(OpenFheCkks, marks=needs_openfhe)
ERRORS = [
    (SealCkks, HemmError),
    (NativeBackend, ValueError),
    pytest.param(OpenFheCkks, HemmError, marks=needs_openfhe),
]

# `x` has a ciphertext for each number of limbs, and the keys serve two limbs.
MISUSES = {
    "add across levels": lambda b, keys, x: b.add(keys, [(x[1], x[2])]),
    "add a plaintext across levels": lambda b, keys, x: b.add_plain([(x[1], *b.encode(ONES, 1.0, 2))]),
    "combine across levels": lambda b, keys, x: b.combine(keys, Matrix.from_dense(np.ones((1, 2))), [x[1], x[2]]),
    "multiply across levels": lambda b, keys, x: b.multiply(keys, [[(x[1], x[2])]]),
    "multiply a plaintext across levels": lambda b, keys, x: b.multiply_plain(
        keys, [[(x[1], *b.encode(ONES, 1.0, 2))]]
    ),
    "sum rotations across levels": lambda b, keys, x: b.rotate_sum(keys, [[(x[1], 1), (x[2], 1)]]),
    "truncate upward": lambda b, keys, x: b.truncate([x[1]], 2),
    "truncate to nothing": lambda b, keys, x: b.truncate([x[1]], 0),
    "rescale the last prime": lambda b, keys, x: b.rescale([x[1]]),
    "multiply at the last prime": lambda b, keys, x: b.multiply(keys, [[(x[1], x[1])]]),
    "multiply above the key": lambda b, keys, x: b.multiply(keys, [[(x[3], x[3])]]),
    "rotate above the key": lambda b, keys, x: b.rotate(keys, [(x[3], [1])]),
    "sum rotations above the key": lambda b, keys, x: b.rotate_sum(keys, [[(x[3], 1)]]),
}


@pytest.mark.parametrize("misuse", MISUSES)
@pytest.mark.parametrize(("kind", "error"), [(Simulator, HemmError), (NativeBackend, ValueError)])
def test_the_simulator_refuses_what_native_does(kind, error, misuse):
    backend = kind(PARAMETERS)
    secret, keys = backend.generate_keys(KeyRequest({1: 2}, 2))
    x = {limbs: backend.encrypt(secret, ONES, 2.0**30, limbs)[0] for limbs in (1, 2, 3)}
    with pytest.raises(error):
        MISUSES[misuse](backend, keys, x)


@pytest.mark.parametrize("kind", [Simulator, SealCkks, OPENFHE])
def test_missing_keys_are_refused(kind):
    backend = kind(PARAMETERS)
    secret, keys = backend.generate_keys(KeyRequest({1: 2}))
    (x,) = backend.encrypt(secret, ONES, 2.0**30, 2)
    with pytest.raises(HemmError, match="key"):
        backend.rotate(keys, [(x, [2])])
    with pytest.raises(HemmError, match="key"):
        backend.multiply(keys, [[(x, x)]])


@pytest.mark.parametrize("kind", [Simulator, NativeBackend])
def test_values_past_the_capacity_wrap_around(kind):
    party = Party(kind(PARAMETERS))
    fitting, wrapping = ONES * 0.9 * PARAMETERS.capacity, ONES * 1.1 * PARAMETERS.capacity
    party.assert_holds(party.encrypt(fitting, 1), fitting)
    assert np.abs(party.decrypt(party.encrypt(wrapping, 1)) - wrapping).max() > PARAMETERS.capacity


def test_seal_refuses_values_past_the_modulus():
    with pytest.raises(HemmError, match="finite and fit the modulus"):
        Party(SealCkks(PARAMETERS)).encrypt(ONES * 1e30, 1)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize(("kind", "error"), ERRORS)
def test_numbers_that_are_not_finite_are_refused(kind, error, value):
    party = Party(kind(PARAMETERS))
    with pytest.raises(error, match="finite"):
        party.encrypt(ONES * value)
    with pytest.raises(error, match="finite"):
        party.backend.add_scalar([(*party.encrypt(ONES), value)])
    with pytest.raises(error, match="finite"):
        party.backend.combine(party.keys, Matrix.diagonal(np.array([value])), party.encrypt(ONES))


@pytest.mark.parametrize(("kind", "error"), ERRORS)
def test_damaged_and_mismatched_bytes_are_refused(kind, error):
    party = Party(kind(PARAMETERS))
    backend = party.backend
    (item,), keys = backend.write_ciphertexts(party.encrypt(ONES, 2)), list(backend.write_keys(party.keys))
    for damaged, limbs in [(b"", 2), (item[:-20], 2), (b"\xff" + item[1:], 2), (item, 3), (keys[0], 2)]:
        with pytest.raises(error):
            backend.read_ciphertexts([damaged], limbs)
    for damaged in (keys[:-1], [*keys[:-1], keys[-1][:-20]], [item, *keys[1:]]):
        with pytest.raises(error):
            backend.read_keys(damaged, party.request)


@pytest.mark.parametrize("kind", [SealCkks, OPENFHE])
def test_keys_that_lack_a_requested_rotation_are_refused(kind):
    party = Party(kind(PARAMETERS))
    with pytest.raises(HemmError, match="lack a rotation"):
        party.backend.read_keys(party.backend.write_keys(party.keys), KeyRequest({2: 1}, 1))


def test_unknown_backends_are_refused():
    with pytest.raises(HemmError, match="no backend 'unknown'"):
        backend_type("unknown")


@pytest.mark.parametrize(
    ("name", "options"),
    [("native", {"base": (60,)}), ("tenseal", {"special": (50, 50)}), ("tenseal", {"degree": 65536})],
)
def test_parameters_past_a_backends_traits_are_refused(name, options):
    with pytest.raises(HemmError, match="cannot run these parameters"):
        open_backend(name, make_parameters(**options))
