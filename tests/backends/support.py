"""Small rings, a backend bundled with its keys, and the native wire form."""

import numpy as np

from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.core.parameters import Parameters, find_primes

STEPS = (1, 5, 31)
SEED_BYTES = 32


def make_parameters(degree=256, base=(50,), rescaling=(36, 36, 36), special=(50,), scale_bits=36):
    primes = iter(find_primes(degree, [*base, *rescaling, *special]))
    return Parameters(degree, *(tuple(next(primes) for _ in bits) for bits in (base, rescaling, special)), scale_bits)


class Party:
    """A backend with a secret and keys for its whole chain."""

    def __init__(self, backend, steps=STEPS):
        self.backend, self.parameters = backend, backend.parameters
        self.top, self.scale = len(self.parameters.chain), 2.0**self.parameters.scale_bits
        self.request = KeyRequest(dict.fromkeys(steps, self.top), self.top)
        self.secret, self.keys = backend.generate_keys(self.request)
        self.generator = np.random.default_rng(0)

    def values(self, rows):
        return self.generator.uniform(-1, 1, (rows, self.parameters.slots))

    def encrypt(self, values, limbs=None):
        return self.backend.encrypt(self.secret, values, self.scale, limbs or self.top)

    def decrypt(self, xs, scale=None):
        return self.backend.decrypt(self.secret, xs, scale or self.scale)

    def product_scale(self, limbs):
        return self.scale**2 / self.parameters.chain[limbs - 1]

    def assert_holds(self, xs, expected, scale=None, tolerance=1e-5):
        actual = self.decrypt(xs, scale)
        assert actual.shape == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def to_wire(parts, primes):
    """An unseeded native ciphertext from residues indexed by part, prime and position."""
    bits = [
        limb.astype(np.uint64)[:, None] >> np.arange(prime.bit_length(), dtype=np.uint64) & np.uint64(1)
        for part in parts
        for limb, prime in zip(part, primes, strict=True)
    ]
    return b"\0" + np.packbits(np.concatenate(bits, axis=None).astype(np.uint8), bitorder="little").tobytes()


def from_wire(item, primes, degree):
    """The residues of the parts that `item` holds: only the first if it is seeded."""
    seeded = item[0]
    bits = np.unpackbits(np.frombuffer(item[1 + seeded * SEED_BYTES :], np.uint8), bitorder="little")
    widths = [prime.bit_length() for prime in primes] * (2 - seeded)
    limbs = np.split(bits, degree * np.cumsum(widths)[:-1])
    residues = [limb.reshape(degree, width) @ 2 ** np.arange(width) for limb, width in zip(limbs, widths, strict=True)]
    return np.reshape(residues, (-1, len(primes), degree))


def seed_of(item):
    assert item[0] == 1
    return item[1 : 1 + SEED_BYTES]


def native_residues(party, x):
    """Both parts of a native ciphertext. Adding zero makes it forget its seed."""
    backend, primes, degree = party.backend, party.parameters.chain[: x.limbs], party.parameters.ring_degree
    (zero,) = backend.read_ciphertexts([to_wire(np.zeros((2, x.limbs, degree)), primes)], x.limbs)
    (item,) = backend.write_ciphertexts(backend.add(party.keys, [(x, zero)]))
    return from_wire(item, primes, degree)


def seal_residues(x):
    words = x.dyn_array()
    return np.array([words.at(i) for i in range(words.size())], np.int64)
