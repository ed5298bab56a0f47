"""Keys, randomness, bytes and decryption."""

import multiprocessing
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.backends.additive.parameters import CURVES, ElGamalParameters
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.registry import open_backend
from tests.additive_support import every_scheme, integers, needs_paillier, round_trip
from tests.support import small

X = torch.linspace(-1, 1, 12).reshape(3, 4)


def copy_of(thing):
    return pickle.loads(pickle.dumps(thing))


@every_scheme
def test_all_but_the_client_can_be_pickled(scheme):
    model, client = small(nn.Linear(4, 2), X, **scheme)
    request = copy_of(copy_of(client.public_keys).encrypt(X))
    assert torch.equal(client.decrypt(copy_of(copy_of(model)(request))), model.emulate(X))
    assert copy_of(model.spec).fingerprint == model.spec.fingerprint
    with pytest.raises(hemm.HemmError, match="cannot be pickled"):
        pickle.dumps(client)


@every_scheme
def test_other_keys_are_refused(scheme):
    model, client = small(torch.add, (X, X), **scheme)
    other = hemm.Client(model.spec, insecure=True)
    with pytest.raises(hemm.HemmError, match="Key mismatch"):
        other.decrypt(model(client.encrypt(X, X)))
    with pytest.raises(hemm.HemmError, match="Key mismatch"):
        model(client.encrypt(X, X)[0], other.encrypt(X, X)[1])


@every_scheme
@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_ciphertext_repeats_after_a_seed_or_a_fork(scheme):
    _, client = small(nn.Identity(), integers(1, 4), **scheme)

    def ciphertexts():
        torch.manual_seed(0)
        tensors = [keys.encrypt(torch.zeros(1, 4)) for keys in (client, client.public_keys)]
        return [x.ciphertext_bytes(position) for x in tensors for position in range(4)]

    context, before = multiprocessing.get_context("fork"), ciphertexts()
    queue = context.Queue()
    child = context.Process(target=lambda: queue.put(ciphertexts()))
    child.start()
    assert len({*before, *ciphertexts(), *queue.get(timeout=60)}) == 24
    child.join()


@every_scheme
def test_damaged_bytes_are_refused(scheme):
    _, client = small(nn.Linear(4, 2), X, **scheme)
    evaluator = client.public_keys.evaluator
    backend, good = evaluator.backend, client.encrypt(X).ciphertext_bytes(0)
    invalid = good[: len(good) // 2].ljust(len(good), b"\xff") if scheme["scheme"] == "elgamal" else bytes(len(good))
    for item in (good[:-1], good + b"\0\0", b"", invalid):
        with pytest.raises(hemm.HemmError, match=r"A ciphertext .* damaged"):
            backend.read_ciphertexts([good, item], 0)
    (key,) = backend.write_keys(evaluator.keys)
    for item in (key[1:], bytes(len(key)), b"\xff" * len(key)):
        with pytest.raises(hemm.HemmError, match=r"public key .* damaged"):
            backend.read_keys([item], KeyRequest())


@every_scheme
def test_a_foreign_ciphertext_does_not_decrypt_to_a_number(scheme):
    model, client = small(nn.Linear(4, 2), X, **scheme)
    foreign = hemm.Client(model.spec, insecure=True).encrypt(X)
    foreign.store.evaluator = client.public_keys.evaluator
    with pytest.raises(hemm.HemmError, match="outside its proved bound"):
        client.decrypt(foreign)


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("bits", [0, 1, 8, 26])
def test_logarithms_are_found_up_to_the_bound_and_no_further(curve, bits):
    backend, bound = open_backend("native", ElGamalParameters(value_bits=bits, curve=curve)), 2**bits
    secret, _ = backend.generate_keys(KeyRequest())

    def decrypted(values):
        return backend.decrypt(secret, backend.encrypt(secret, np.array(values, float), 1, 0), 1).ravel().tolist()

    powers = [sign * (2**power - less) for power in range(bits + 1) for less in (0, 1) for sign in (1, -1)]
    values = powers if bits > 8 else list(range(-bound, bound + 1))
    assert decrypted(values) == values
    for value in (bound, -bound):
        assert decrypted([value]) == [value]
        with pytest.raises(hemm.HemmError, match="outside its proved bound"):
            decrypted([value + np.sign(value)])


@needs_paillier
def test_paillier_has_3072_bits_and_phe_reads_its_ciphertexts():
    from phe import EncryptedNumber

    weight, x = integers(3, 2), integers(1, 3)
    model = hemm.convert(lambda x: x @ weight, x, scheme="paillier")
    client = hemm.Client(model.spec)
    secret, result = client._secret, model(client.encrypt(x))
    assert secret.public_key.n.bit_length() == model.plan.parameters.modulus_bits == 3072
    numbers = [EncryptedNumber(secret.public_key, int.from_bytes(result.ciphertext_bytes(i), "big")) for i in range(2)]
    assert [list(map(secret.decrypt, numbers))] == (x @ weight).tolist() == round_trip(model, client, x).tolist()


def test_a_circuit_that_reaches_past_its_registers_is_refused():
    model, client = small(nn.Linear(4, 2), X, scheme="elgamal")
    circuit, evaluator = model._compiled.programs[0].operations[0].kernel.circuit, client.public_keys.evaluator
    with pytest.raises(ValueError, match="invalid circuit"):
        evaluator.backend.evaluate(
            evaluator.keys, replace(circuit, registers=6), client.encrypt(X).store.ciphertexts.items
        )
