import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hemm_torch as hemm
from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.registry import open_backend
from hemm_torch.core.counts import Counts
from hemm_torch.core.errors import InvalidIR
from hemm_torch.core.parameters import MODULUS_LIMITS
from hemm_torch.ir.cipher import Context
from hemm_torch.kernels.bootstrap.method import BootstrapRequest
from hemm_torch.kernels.bootstrap.native import NativeBootstrapper
from hemm_torch.kernels.cost import needed_keys, works_of
from hemm_torch.runtime.executor import execute


@cache
def keyed(ring, period, grade):
    bootstrapper = NativeBootstrapper(NativeBootstrapper.design(BootstrapRequest(ring, 10**6, period, 2, 42, grade)))
    backend = open_backend("native", bootstrapper.parameters)
    request = needed_keys(backend.parameters, works_of(bootstrapper.program(1), backend))
    secret, keys = backend.generate_keys(request)
    return bootstrapper, Evaluator(backend, keys, request), secret


def bootstrapped(bootstrapper, evaluator, x, bound):
    program = bootstrapper.program(len(x.items), bound)
    program.verify()
    return execute(program, Context(evaluator), [evaluator.lower(x, bootstrapper.entry_level(bound))])[0]


def distorted(bootstrapper, slots, generator):
    return bootstrapper.program(1).operations[-1].distorted(bootstrapper.parameters, slots, generator)


def counts(bootstrapper, ciphertexts):
    works = works_of(bootstrapper.program(ciphertexts), NativeBackend(bootstrapper.parameters))
    return sum((work.total for _, work, _ in works), Counts())


def decrypted(evaluator, secret, x):
    return evaluator.backend.decrypt(secret, x.items, evaluator.parameters.scales[x.level])


def periodic(count, period, slots):
    return np.tile(np.random.default_rng(period).uniform(-1, 1, (count, period)), slots // period)


@settings(max_examples=20)
@given(st.integers(0, 8), st.integers(1, 3), st.sampled_from([0.05, 1, 7.5, 256, 3000]), st.booleans())
def test_slots_come_back_at_the_exit_level(period_bits, count, bound, spare_level):
    bootstrapper, evaluator, secret = keyed(512, 2**period_bits, 0)
    slots = bound * periodic(count, 2**period_bits, 256)
    y = bootstrapped(
        bootstrapper, evaluator, evaluator.encrypt(slots, bootstrapper.entry_level(bound) + spare_level), bound
    )
    assert y.level == bootstrapper.parameters.entry_level + 2
    assert np.abs(decrypted(evaluator, secret, y) - slots).max() < bound * 2**-18


@pytest.mark.parametrize(("ring", "grade", "bits"), [(1024, 0, 19), (1024, 1, 22), (1024, 2, 24), (8192, 0, 16)])
def test_each_grade_is_as_precise_as_predicted(ring, grade, bits):
    bootstrapper, evaluator, secret = keyed(ring, ring // 2, grade)
    slots = periodic(2, ring // 2, ring // 2)
    errors = (
        decrypted(evaluator, secret, bootstrapped(bootstrapper, evaluator, evaluator.encrypt(slots, 4), 1.0)) - slots
    )
    predicted = distorted(bootstrapper, slots, np.random.default_rng(0)) - slots
    assert np.abs(errors).max() < 2**-bits
    assert abs(np.log2(errors.std() / predicted.std())) < 1


def test_an_outlier_spoils_only_its_own_slot():
    bootstrapper, evaluator, secret = keyed(512, 256, 0)
    slots = periodic(2, 256, 256)
    slots[0, 5] = 300
    errors = (
        decrypted(evaluator, secret, bootstrapped(bootstrapper, evaluator, evaluator.encrypt(slots, 2), 1.0)) - slots
    )
    assert np.argwhere(abs(errors) > 2**-16).tolist() == [[0, 5]]


def test_a_bootstrap_is_a_sequence_of_conversions():
    operations = keyed(512, 256, 0)[0].program(1).operations
    assert [(str(x), x.result.type.encoding.value) for x in operations] == [
        ("ToCoefficients", "coefficients"),
        ("ModRaise", "coefficients"),
        ("ToSlots", "slots"),
        ("EvalMod", "slots"),
    ]


def test_keys_travel_and_have_their_predicted_size():
    bootstrapper, evaluator, secret = keyed(512, 16, 0)
    assert sum(map(len, evaluator.backend.write_keys(evaluator.keys))) == evaluator.backend.key_size(evaluator.request)
    copy, slots = pickle.loads(pickle.dumps(evaluator)), periodic(1, 16, 256)
    assert np.allclose(
        decrypted(copy, secret, bootstrapped(bootstrapper, copy, copy.encrypt(slots, 1), 1.0)), slots, atol=1e-5
    )


def test_the_key_under_the_sparse_secret_has_two_primes():
    _, evaluator, _ = keyed(512, 16, 0)
    with_two_primes = 1 + 32 + 2 * 50 * 512 // 8
    assert [len(x) for x in evaluator.backend.write_keys(evaluator.keys)].count(with_two_primes) == 1


def test_few_slots_and_pairs_cost_less():
    full, few = (
        NativeBootstrapper(NativeBootstrapper.design(BootstrapRequest(65536, 1747, n, 10, 38, 0))) for n in (32768, 64)
    )
    assert counts(few, 1)["plain_multiplications"] < counts(full, 1)["plain_multiplications"] / 2
    # One conjugation joins the pair.
    assert counts(full, 2)["rotations"] == counts(full, 1)["rotations"] + 1


@pytest.mark.parametrize("ring", [32768, 65536, 131072])
def test_a_sparse_secret_claims_no_more_than_128_bits(ring):
    parameters = NativeBootstrapper.design(BootstrapRequest(ring, MODULUS_LIMITS[128][ring], 64, 5, 30, 0))
    assert parameters.modulus_bits <= MODULUS_LIMITS[128][ring]
    assert parameters.security == 128
    assert replace(parameters, ring_degree=16384, rescaling=()).security is None
    assert replace(parameters, ring_degree=32768, base=parameters.special[-1:], rescaling=()).security is None


def test_no_parameters_are_designed_past_the_limit():
    assert NativeBootstrapper.design(BootstrapRequest(16384, MODULUS_LIMITS[128][16384], 64, 1, 30, 0)) is None


def test_misuse_is_refused():
    bootstrapper, _, _ = keyed(512, 256, 0)
    program = bootstrapper.program(1)
    with pytest.raises(InvalidIR, match="does not suit its sources"):
        replace(program, operations=(replace(program.operations[0], gain=0.5), *program.operations[1:])).verify()
    with pytest.raises(hemm.HemmError, match="do not suit bootstrapping"):
        NativeBootstrapper(replace(bootstrapper.parameters, grade=1))
    with pytest.raises(hemm.HemmError, match="cannot run these parameters"):
        open_backend("tenseal", bootstrapper.parameters)


@pytest.mark.parametrize("period", [8, 16, 128])
def test_few_slots_take_fewer_stages_under_the_same_parameters(period):
    full = keyed(8192, 4096, 0)[0]
    few, backend = full.for_period(period), open_backend("native", full.parameters)
    assert len(few.stages) < len(full.stages)
    assert few.seconds(1) < full.seconds(1)
    request = needed_keys(backend.parameters, works_of(few.program(1), backend))
    secret, keys = backend.generate_keys(request)
    evaluator, slots = Evaluator(backend, keys, request), periodic(1, period, 4096)
    y = bootstrapped(few, evaluator, evaluator.encrypt(slots, 4), 1.0)
    assert y.level == full.parameters.exit_level
    assert np.abs(decrypted(evaluator, secret, y) - slots).max() < 2**-16
