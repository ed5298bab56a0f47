"""With the same primes and secret, SEAL and the native kernels read each other's ciphertexts."""

import numpy as np
import pytest

from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.seal import files
from hemm_torch.backends.seal.ckks import SealCkks
from hemm_torch.core.sparse import Matrix
from tests.backends.support import Party, make_parameters, native_residues, seal_residues, to_wire


class Twins:
    def __init__(self, parameters):
        self.degree, self.chain = parameters.ring_degree, parameters.chain
        self.seal, self.native = Party(SealCkks(parameters)), Party(NativeBackend(parameters))
        backend = self.native.backend
        self.native.secret = backend.ring.import_secret_key(
            seal_residues(self.seal.secret.data()).reshape(-1, self.degree)
        )
        self.native.keys = backend.keys_for(self.native.secret, self.native.request)

    def to_native(self, x):
        limbs = x.coeff_modulus_size()
        item = to_wire(seal_residues(x).reshape(2, limbs, self.degree), self.chain[:limbs])
        return self.native.backend.read_ciphertexts([item], limbs)[0]

    def to_seal(self, x):
        backend = self.seal.backend
        item = files.framed_ciphertext(backend.parms_ids[x.limbs], native_residues(self.native, x))
        return backend.read_ciphertexts([item], x.limbs)[0]


@pytest.fixture(scope="module", params=[256, 2048])
def twins(request):
    return Twins(make_parameters(request.param))


@pytest.fixture(params=["from-seal", "from-native"])
def route(request, twins):
    if request.param == "from-seal":
        return twins.seal, twins.to_native, twins.native
    return twins.native, twins.to_seal, twins.seal


def compute(party, x, y, weights):
    """rotate(x * y, 5) * weights, and its scale."""
    backend, keys, top = party.backend, party.keys, party.top
    (rotated,) = backend.rotate(keys, [(*backend.multiply(keys, [[(x, y)]]), [5])])
    products = backend.multiply_plain(keys, [[(*rotated, *backend.encode(weights, party.scale, top - 1))]])
    return backend.rescale(products), party.product_scale(top) * party.scale / party.parameters.chain[top - 2]


def test_each_decrypts_what_the_other_encrypted(route):
    sender, carry, receiver = route
    values = sender.values(1)
    for limbs in (1, sender.top):
        xs = sender.encrypt(values, limbs) + sender.backend.encrypt_public(sender.keys, values, sender.scale, limbs)
        receiver.assert_holds([carry(x) for x in xs], values.repeat(2, 0))


def test_each_decrypts_what_the_other_computed(route):
    sender, carry, receiver = route
    values, weights = sender.values(2), sender.values(1)
    (result,), scale = compute(sender, *sender.encrypt(values), weights)
    receiver.assert_holds([carry(result)], np.roll(values.prod(0), -5) * weights, scale)


def test_each_computes_on_what_the_other_encrypted(route):
    sender, carry, receiver = route
    values, weights = sender.values(2), sender.values(1)
    results, scale = compute(receiver, *map(carry, sender.encrypt(values)), weights)
    receiver.assert_holds(results, np.roll(values.prod(0), -5) * weights, scale)


def test_combine_and_rescale_give_the_same_residues(twins):
    xs = twins.seal.encrypt(twins.seal.values(16))
    weights = Matrix.from_dense(np.round(twins.seal.generator.normal(0, 2.0**36, (8, 16))))

    def last_row(party, inputs):
        return party.backend.rescale(party.backend.combine(party.keys, weights, inputs))[-1]

    native = last_row(twins.native, [twins.to_native(x) for x in xs])
    np.testing.assert_array_equal(
        native_residues(twins.native, native).ravel(), seal_residues(last_row(twins.seal, xs))
    )
