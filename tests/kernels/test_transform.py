from unittest.mock import patch

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.registry import open_backend
from hemm_torch.core import Matrix, Parameters, find_primes
from hemm_torch.ir.cipher import Context
from hemm_torch.kernels import transform
from hemm_torch.kernels.transform import LinearTransform
from hemm_torch.layouts.tiling import Tiling

SLOTS = 256


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 2, 8, 64]), st.sampled_from([1, 0.1]))
def test_subrings_and_complex_slots_give_the_same_product(inputs, outputs, lanes, density):
    generator, primes = np.random.default_rng(inputs), tuple(find_primes(2 * SLOTS, [50, 50, 40]))
    parameters = Parameters(2 * SLOTS, primes[:1], primes[2:], primes[1:2], 40)
    source, target = Tiling(SLOTS, lanes, inputs), Tiling(SLOTS, lanes, outputs)
    weights = generator.normal(size=(outputs, inputs)) * (generator.random((outputs, inputs)) < density)
    rows, matrix = generator.normal(size=(lanes, inputs)), Matrix.from_dense(weights).without_zeros()
    with patch.object(transform, "_FEWEST_PAIRED", 0):
        ways = LinearTransform.plan(matrix, source, target).with_periods()
    for way in ways:
        backend, request = open_backend("native", parameters), KeyRequest(dict.fromkeys(way.work.steps, 2))
        secret, keys = backend.generate_keys(request)
        evaluator = Evaluator(backend, keys, request)
        y = way.run(Context(evaluator), evaluator.encrypt(source.pack(rows), 1), lambda: matrix)
        actual = target.unpack(backend.decrypt(secret, y.items, parameters.scales[0]), lanes)
        assert np.allclose(actual, rows @ weights.T, atol=1e-5)
