from dataclasses import replace
from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.rotations import composing_keys
from hemm_torch.backends.simulate import Simulator
from hemm_torch.core import Matrix, Parameters, find_primes
from hemm_torch.ir.cipher import Context
from hemm_torch.kernels import transform
from hemm_torch.kernels.transform import LinearTransform
from hemm_torch.layouts.tiling import Tiling

SLOTS = 256
PRIMES = tuple(find_primes(2 * SLOTS, [50, 50, 40, 40, 50]))


def assert_multiplies(way, weights, *, kind=NativeBackend, composed=False, special=1):
    """Runs two blocks of rows, and returns the backend."""
    parameters = Parameters(2 * SLOTS, PRIMES[:1], PRIMES[2:4], PRIMES[1::3][:special], 40)
    rows, rotations = np.random.default_rng(0).normal(size=(2 * way.source.lanes, way.source.features)), way.work.steps
    request = KeyRequest(
        composing_keys(dict.fromkeys(rotations, 3), SLOTS) if composed else dict.fromkeys(rotations, 3)
    )
    secret, keys = (backend := kind(parameters)).generate_keys(request)
    evaluator = Evaluator(backend, keys, request)
    x = evaluator.encrypt(way.source.pack(rows), 2)
    y = way.run(Context(evaluator), x, lambda: Matrix.from_dense(weights).without_zeros())
    actual = way.target.unpack(backend.decrypt(secret, y.items, parameters.scales[1]), len(rows))
    assert np.allclose(actual, rows @ weights.T, atol=1e-5)
    return backend


def ways_for(weights, lanes):
    source, target = (Tiling(SLOTS, lanes, size) for size in weights.shape[::-1])
    matrix = Matrix.from_dense(weights).without_zeros()
    return LinearTransform.plan(matrix, source, target, hoists_sums=True).with_periods()


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 2, 8, 64]), st.sampled_from([1, 0.1]))
def test_subrings_and_complex_slots_give_the_same_product(inputs, outputs, lanes, density):
    generator = np.random.default_rng(inputs)
    weights = generator.normal(size=(outputs, inputs)) * (generator.random((outputs, inputs)) < density)
    with patch.object(transform, "_FEWEST_PAIRED", 0):
        ways = ways_for(weights, lanes)
    for way in ways:
        assert_multiplies(way, weights)


@settings(max_examples=25)
@given(st.integers(3, 6), st.integers(3, 6), st.sampled_from([1, 2, 4]), st.sampled_from([1, 4]), st.integers(1, 2))
def test_a_thin_layer_is_double_hoisted_under_any_keys(input_bits, output_bits, lanes, spacing, special):
    weights = np.random.default_rng(lanes).normal(size=(2**output_bits, 2**input_bits))
    weights *= np.subtract.outer(*map(np.arange, weights.shape)) % spacing == 0
    _, way = ways_for(weights, lanes)
    with patch.object(NativeBackend, "transform", autospec=True, side_effect=NativeBackend.transform) as hoisted:
        assert_multiplies(way, weights, special=special)
    assert hoisted.call_count == 2
    assert_multiplies(way, weights, composed=True)
    counts = assert_multiplies(way, weights, kind=Simulator).counts
    assert replace(counts, encryptions=0, decryptions=0, encodings=0) == way.work.total.without_encodings() * 2
