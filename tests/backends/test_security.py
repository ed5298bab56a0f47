"""Rules whose breach would leave every result correct."""

import multiprocessing
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from tenseal import sealapi

from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.seal.ckks import SealCkks
from hemm_torch.backends.seal.files import signature
from hemm_torch.core import noise
from tests.backends.support import Party, from_wire, make_parameters, native_residues, seal_residues, seed_of, to_wire

PARAMETERS = make_parameters(4096)
ZEROS = np.zeros((1, PARAMETERS.slots))


@pytest.fixture(scope="module")
def native():
    return Party(NativeBackend(PARAMETERS))


@pytest.fixture(scope="module", params=[NativeBackend, SealCkks])
def party(request):
    return Party(request.param(PARAMETERS))


def residues(party, x):
    if party.backend.name == "native":
        return native_residues(party, x)
    return seal_residues(x).reshape(2, -1, PARAMETERS.ring_degree)


def fresh_draws(party):
    """The masks of both kinds of encryption, and the error of the first."""
    xs = party.encrypt(ZEROS, 1) + party.backend.encrypt_public(party.keys, ZEROS, party.scale, 1)
    return [residues(party, x)[1].tobytes() for x in xs] + [party.decrypt(xs[:1]).tobytes()]


def assert_distinct(items):
    assert len(set(items)) == len(items)


def assert_uncorrelated(rows):
    correlations = np.corrcoef(rows) - np.eye(len(rows))
    assert np.abs(correlations).max() < 7 / np.sqrt(len(rows[0]))


def error_coefficients(party, xs):
    """The real parts of the slots of encrypted zeros give (e[j] - e[N - j]) / 2, which is what comes back."""
    degree = PARAMETERS.ring_degree
    exponents = np.array([pow(3, slot, 2 * degree) for slot in range(degree // 2)])
    values = np.zeros((len(xs), 2 * degree))
    values[:, exponents] = values[:, -exponents] = party.decrypt(xs, 1.0)
    return np.fft.fft(values).real[:, 1 : degree // 2] / degree


def test_no_seed_serves_twice_across_ciphertexts_and_key_digits(native):
    backend = native.backend
    xs = native.encrypt(ZEROS.repeat(32, 0)) + native.encrypt(ZEROS.repeat(32, 0))
    keys = [*backend.write_keys(native.keys), *backend.write_keys(backend.keys_for(native.secret, native.request))]
    assert len(keys) == 2 * (1 + 4 * 4)
    assert_distinct([seed_of(item) for item in backend.write_ciphertexts(xs) + keys])


def test_masks_are_independent_across_ciphertexts_and_primes(party):
    xs = party.encrypt(ZEROS.repeat(3, 0)) + party.backend.encrypt_public(
        party.keys, ZEROS.repeat(3, 0), 1.0, party.top
    )
    assert_uncorrelated(np.concatenate([residues(party, x)[1] for x in xs]))


def test_seeding_python_numpy_and_torch_changes_nothing(party):
    def seeded(draw):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        random.seed(0)
        return draw()

    assert_distinct(seeded(partial(fresh_draws, party)) + seeded(partial(fresh_draws, party)))
    first, second = (seeded(partial(Party, party.backend, [])) for _ in range(2))
    assert np.abs(second.decrypt(first.encrypt(ZEROS))).max() > 1e6


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_children_work_and_draw_afresh(party):
    context = multiprocessing.get_context("fork")
    queue, draws = context.Queue(), fresh_draws(party)
    children = [context.Process(target=lambda: queue.put(fresh_draws(party)), daemon=True) for _ in range(2)]
    for child in children:
        child.start()
    try:
        draws += queue.get(timeout=60) + queue.get(timeout=60) + fresh_draws(party)
    finally:
        for child in children:
            child.kill()
            child.join()
    assert_distinct(draws)


def test_fresh_ciphertexts_carry_independent_errors_of_the_right_deviation(party):
    halves = error_coefficients(party, party.encrypt(ZEROS.repeat(16, 0)))
    np.testing.assert_allclose(2 * halves, np.round(2 * halves), atol=1e-6)
    assert halves.std() * np.sqrt(2) == pytest.approx(noise.ERROR_DEVIATION, rel=0.03)
    assert_uncorrelated(halves)


def test_the_public_key_carries_an_error(native):
    degree, chain = PARAMETERS.ring_degree, PARAMETERS.chain
    item = next(native.backend.write_keys(native.keys))
    # Its first limb is a seeded encryption of zero.
    first_limb = item[: 1 + len(seed_of(item)) + degree // 8 * chain[0].bit_length()]
    halves = error_coefficients(native, native.backend.read_ciphertexts([first_limb], 1))
    assert halves.std() * np.sqrt(2) == pytest.approx(noise.ERROR_DEVIATION, rel=0.12)


def test_key_digits_carry_independent_errors(native):
    """Every digit but the first encrypts zero on the first prime."""
    length = 1 + 32 + PARAMETERS.ring_degree // 8 * PARAMETERS.chain[0].bit_length()
    digits = list(native.backend.write_keys(native.keys))[2 : 1 + native.top]
    halves = error_coefficients(native, native.backend.read_ciphertexts([item[:length] for item in digits], 1))
    assert halves.std() * np.sqrt(2) == pytest.approx(noise.ERROR_DEVIATION, rel=0.08)
    assert_uncorrelated(halves)


def test_the_error_does_not_come_from_the_published_seed(native):
    """The error sampler counts the bits of a word, and the mask shows those of the seed's stream."""
    backend, degree, prime = native.backend, PARAMETERS.ring_degree, PARAMETERS.chain[0]
    xs = native.encrypt(ZEROS.repeat(4, 0), 1)
    for x, halves in zip(xs, error_coefficients(native, xs), strict=True):
        words = (native_residues(native, x)[1, 0] + prime // 2) % prime
        bits = words[:, None] >> np.arange(42) & 1
        guess = bits[:, :21].sum(1) - bits[:, 21:].sum(1)
        assert_uncorrelated([halves, (guess[1:] - guess[:0:-1])[: degree // 2 - 1]])
    # The seed gives the mask and nothing else: the rest of the ciphertext travels in full.
    (item,) = backend.write_ciphertexts(xs[:1])
    np.testing.assert_array_equal(from_wire(item, [prime], degree)[0], native_residues(native, xs[0])[0])


def test_the_secret_is_uniform_and_ternary(native):
    degree, prime = PARAMETERS.ring_degree, PARAMETERS.chain[0]
    # The ciphertext (0, 1) decrypts to the secret.
    item = to_wire(np.arange(2).reshape(2, 1, 1).repeat(degree, 2), [prime])
    (halves,) = error_coefficients(native, native.backend.read_ciphertexts([item], 1))
    differences, counts = np.unique(np.round(2 * halves, 6), return_counts=True)
    assert differences.tolist() == [-2, -1, 0, 1, 2]
    np.testing.assert_allclose(counts / len(halves), np.array([1, 2, 3, 2, 1]) / 9, atol=0.07)


def test_size_does_not_depend_on_the_data(party):
    values = np.concatenate([ZEROS, ZEROS + 1000, party.values(1)])
    sizes = [len(item) for item in party.backend.write_ciphertexts(party.encrypt(values))]
    # SEAL compresses, so its sizes vary by a few percent with the randomness.
    assert np.ptp(sizes) <= (0.1 * sizes[0] if party.backend.name == "tenseal" else 0)


def test_a_secret_cannot_be_pickled(party):
    with pytest.raises(TypeError, match="pickle"):
        pickle.dumps(party.secret)


def test_seal_writes_no_secret_to_disk(monkeypatch):
    signature()  # It saves an empty plaintext, once in a process.
    saved = []
    for kind in (sealapi.SecretKey, sealapi.Plaintext):
        monkeypatch.setattr(kind, "save", lambda self, path: saved.append(self))
    party = Party(SealCkks(make_parameters()))
    backend, values = party.backend, party.values(1)
    backend.read_keys(backend.write_keys(party.keys), party.request)
    party.assert_holds(backend.read_ciphertexts(backend.write_ciphertexts(party.encrypt(values)), party.top), values)
    assert saved == []
