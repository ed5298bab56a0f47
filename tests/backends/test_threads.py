"""The native kernels follow PyTorch's thread count, and give the same bytes whatever runs them."""

import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch

from hemm_torch._native import Ring
from hemm_torch.backends.native import NativeBackend
from hemm_torch.core.sparse import Matrix
from tests.backends.support import STEPS, Party, make_parameters

TASKS = Path("/proc/self/task")


@pytest.fixture(autouse=True)
def _restore_thread_count():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.mark.skipif(not TASKS.exists(), reason="counts threads as Linux lists them")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("count", [1, 3])
def test_the_pool_has_as_many_threads_as_torch(count):
    party = Party(NativeBackend(make_parameters()))
    values, context = party.values(1), multiprocessing.get_context("fork")
    started = context.Value("i", -1)

    # A forked child starts with one thread, so no other pool comes or goes while it counts.
    def count_started():
        before = len(list(TASKS.iterdir()))
        party.encrypt(values)
        started.value = len(list(TASKS.iterdir())) - before

    torch.set_num_threads(count)
    child = context.Process(target=count_started, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert started.value == count


@pytest.mark.parametrize("special", [(50,), (50, 50)])
def test_results_depend_on_neither_threads_nor_vector_instructions(special):
    parameters = make_parameters(2048, special=special)
    party, scalar = Party(NativeBackend(parameters)), NativeBackend(parameters)
    scalar.ring = Ring(
        2048, parameters.chain, parameters.special, torch.get_num_threads, scalar.gadget, vectorize=False
    )
    xs, keys, values = party.encrypt(party.values(18)), party.keys, party.values(18)
    weights = Matrix.from_dense(np.round(party.generator.normal(0, 2.0**30, (9, 18))))

    def run(backend, threads):
        torch.set_num_threads(threads)
        plains = backend.encode(values, party.scale, party.top)
        results = [
            *backend.rescale(backend.combine(keys, weights, xs)),
            *backend.multiply_plain(keys, [list(zip(xs, plains, strict=True))]),
            *backend.multiply(keys, [list(zip(xs, xs[::-1], strict=True))]),
            *backend.rotate(keys, [(xs[0], STEPS)])[0],
            *backend.rotate_sum(keys, [list(zip(xs, STEPS * 6, strict=True))]),
        ]
        return backend.write_ciphertexts(results)

    assert run(party.backend, 1) == run(party.backend, 3) == run(scalar, 2)
