"""Every variant of every product algorithm on the simulator: its result, its counts, its keys and its depth."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hemm_torch.backends.constants import Constants, EncryptedWeights
from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.simulate import Simulator
from hemm_torch.core.parameters import Parameters, find_primes
from hemm_torch.ir.cipher import Context, Encoding, ProgramBuilder
from hemm_torch.kernels.matmul.call import Entry, KernelCall
from hemm_torch.kernels.matmul.grids import algorithm as kernel_module
from hemm_torch.kernels.matmul.grids.algorithm import ProductAlgorithm
from hemm_torch.kernels.matmul.operands import Shape, Side
from hemm_torch.kernels.matmul.registry import registered
from hemm_torch.kernels.matmul.slots.attention.skewed import SkewedContext, SkewedScores
from hemm_torch.kernels.matmul.task import Task
from hemm_torch.runtime.executor import execute

SLOTS, DEPTH = 128, 4
base, *rescaling, special = find_primes(2 * SLOTS, [50, *[40] * DEPTH, 50])
PARAMETERS = Parameters(2 * SLOTS, (base,), tuple(rescaling), (special,), 40)
BOTH = (Side.ENCRYPTED, Side.ENCRYPTED)
SIDES = [BOTH, BOTH] + [
    (Side.ENCRYPTED, side)[::order] for side in (Side.WEIGHTS, Side.INPUT, Side.ENCRYPTED_WEIGHTS) for order in (1, -1)
]

# One, primes, sizes with common factors, and sizes just past what a ciphertext holds.
SIZES = st.one_of(st.sampled_from([1, 2, 3, 4, 5, 6, 7]), st.sampled_from([1, 8, 11, 12, 13, 16, 17]))
SHAPES = st.one_of(st.tuples(SIZES, SIZES, SIZES), st.permutations([1, 2, SLOTS + 1]))


@pytest.mark.parametrize("name", registered(ProductAlgorithm))
@given(SHAPES, st.sampled_from([1, 1, 2, 5]), st.sampled_from([1, 1, 4, SLOTS]), st.sampled_from(SIDES), st.data())
def test_product_counts_keys_and_depth(name, shape, batch, lanes, sides, data):
    assume(lanes < SLOTS or batch * math.prod(shape) < 500)
    # Little room makes an algorithm work in rounds.
    with mock.patch.object(kernel_module, "_SLOTS_AT_ONCE", SLOTS * data.draw(st.sampled_from([4, 24, 4096]))):
        found = list(registered()[name].kernels_for(Task(batch, Shape(*shape), SLOTS, lanes, sides)))
    assume(found)
    assert_right_and_as_counted(data.draw(st.sampled_from(found)))


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize(
    ("heads", "tokens", "size"), [(1, 4, 4), (2, 4, 16), (1, 7, 3), (2, 8, 20), (1, 16, 9), (2, 13, 5), (3, 8, 8)]
)
def test_skewed_attention(heads, tokens, size, lanes):
    for shape, kind in (((tokens, size, tokens), SkewedScores), ((tokens, tokens, size), SkewedContext)):
        found = registered()["attention"].kernels_for(Task(heads, Shape(*shape), SLOTS, lanes, BOTH))
        skewed = [kernel for kernel in found if isinstance(kernel.algorithm, kind)]
        assert skewed
        for kernel in skewed:
            assert_right_and_as_counted(kernel)


@pytest.mark.parametrize(("tokens", "most_keys"), [(32, 64), (128, 72)])
def test_the_skewed_products_of_bert_share_few_keys(tokens, most_keys):
    steps = set()
    for shape, kind in (((tokens, 64, tokens), SkewedScores), ((tokens, tokens, 64), SkewedContext)):
        found = registered()["attention"].kernels_for(Task(12, Shape(*shape), 2**15, 1, BOTH))
        steps |= set(next(kernel for kernel in found if isinstance(kernel.algorithm, kind)).work.steps)
    assert len(steps) <= most_keys


def assert_right_and_as_counted(kernel):
    batch, (n, m, p), lanes, sides = kernel.task.batch, kernel.task.shape, kernel.task.lanes, kernel.task.sides
    random = np.random.default_rng(n * m * p)
    a, b = random.normal(size=(lanes, batch, n, m)), random.normal(size=(lanes, batch, m, p))

    work = kernel.work
    rotations = {step: PARAMETERS.limbs(DEPTH - spent) for step, spent in work.steps.items()}
    simulator, keys = Simulator(PARAMETERS), KeyRequest(rotations, PARAMETERS.limbs(DEPTH))
    evaluator, builder, operands, entries = Evaluator(simulator, keys, keys), ProgramBuilder(PARAMETERS), [], []
    for operand, (x, side) in enumerate(zip((a, b), sides, strict=True)):
        rows, level = x.reshape(lanes, -1), DEPTH - kernel.starts[operand]
        tiling = kernel.operand_tiling(operand, np.arange(x[0].size), x[0].size)
        operands.append(evaluator.encrypt(tiling.pack(rows), level) if side is Side.ENCRYPTED else rows)
        entries.append(Entry(tiling) if side is Side.ENCRYPTED else None)
        builder.input(builder.slots(tiling, level, encoding=Encoding.SLOTS if entries[-1] else Encoding.CLEAR))
    indices = [np.arange(x[0].size).reshape(x[0].shape) for x in (a, b)]
    call = KernelCall(kernel, tuple(entries), kernel.result_tiling())
    program = builder.finish([call.emit(builder, builder.finish([]).inputs, indices, DEPTH - work.depth)], [1])
    program.verify()
    weights = EncryptedWeights(evaluator) if Side.ENCRYPTED_WEIGHTS in sides else None
    context = Context(evaluator, Constants(encrypted_weights=weights), rows=lanes)
    execute(program, context, operands)
    simulator.counts_by_limbs.clear()
    (result,) = execute(program, context, operands)

    assert result.level == DEPTH - work.depth
    assert {limbs: counts for limbs, counts in simulator.counts_by_limbs.items() if any(counts.values())} == {
        PARAMETERS.limbs(DEPTH - spent): counts for spent, counts in work.counts.items() if any(counts.values())
    }
    slots, tiling = simulator.decrypt(None, result.items, PARAMETERS.scales[result.level]), kernel.result_tiling()
    expected = (a @ b).reshape(lanes, -1)
    np.testing.assert_allclose(tiling.unpack(slots, lanes), expected, atol=1e-7)
    if not tiling.junk:
        np.testing.assert_allclose(slots, tiling.pack(expected), atol=1e-7)


def all_kernels(name, shape, slots=4096):
    found = list(registered()[name].kernels_for(Task(1, Shape(*shape), slots, 1, BOTH)))
    assert found
    return found


@pytest.mark.parametrize("shape", [(43, 45, 44), (44, 43, 45), (16, 19, 17), (3, 4, 5), (29, 64, 31)])
def test_bicyclic_is_within_its_formula(shape):
    m = shape[1]
    for kernel in all_kernels("bicyclic", shape):
        counts = kernel.work.total
        assert (kernel.work.depth, counts.multiplications, counts.plain_multiplications) == (1, m, 0)
        assert counts.rotations <= 2 * m - 2
    assert min(len(kernel.work.steps) for kernel in all_kernels("bicyclic", shape)) <= 5 * math.sqrt(m)


def test_bicyclic_log_is_within_its_formula():
    for kernel in all_kernels("bicyclic-log", (15, 16, 17)):
        counts = kernel.work.total
        assert (kernel.work.depth, counts.multiplications, counts.plain_multiplications, counts.rotations) == (
            1,
            1,
            0,
            4,
        )


def test_blocks_share_their_rotations():
    (kernel, *_) = all_kernels("bicyclic-block", (256, 256, 256))
    pairs, m = math.prod(kernel.algorithm.grid), kernel.algorithm.block.m
    assert kernel.work.total.multiplications == m * pairs
    assert kernel.work.total.rotations <= 2 * (m + 1) * pairs / 4


def test_strassen_is_within_its_formula():
    for kernel in all_kernels("bicyclic-strassen", (256, 256, 256)):
        counts, m = kernel.work.total, kernel.algorithm.block.m
        assert (kernel.work.depth, counts.multiplications, counts.plain_multiplications) == (1, m * 7**3, 0)
        assert m <= 35
        assert counts.rotations <= 2 * (m + 1) * 7**3


@pytest.mark.parametrize("shape", [(128, 131, 129), (256, 17, 257), (2049, 8, 2051), (1024, 1025, 17)])
def test_segmented_is_within_its_formula(shape):
    n, m, p = shape
    windows = m * math.ceil(n * p / 4096)
    for kernel in all_kernels("bicyclic-segmented", shape):
        counts = kernel.work.total
        assert (kernel.work.depth, counts.multiplications) == (2, windows)
        assert counts.rotations <= 2 * windows
        assert counts.plain_multiplications <= 4 * windows
        assert len(kernel.work.steps) <= 2 * m


def test_replicate_is_within_its_formula():
    n, m, p = shape = (32, 33, 13847)
    (kernel,) = (x for x in all_kernels("replicate", shape) if not x.transposed and x.algorithm.group == 8)
    counts, segments = kernel.work.total, math.ceil(p / 4096)
    assert (kernel.work.depth, counts.multiplications, kernel.tiles[0]) == (3, m * n * segments, 1)
    assert counts.rotations <= n * m * (12 / 8 + 3)
    assert counts.plain_multiplications - counts.scalar_multiplications <= n * m * (1 + 1 / 8)


@pytest.mark.parametrize("shape", [(64, 64, 64), (5, 3, 4), (64, 1, 64), (10, 64, 7), (33, 32, 60), (20, 30, 25)])
def test_smmhe_is_within_its_formula(shape):
    published = [kernel for kernel in all_kernels("smmhe", shape) if kernel.algorithm.as_published]
    assert published
    for kernel in published:
        assert kernel.work.total.multiplications == shape[1]
        assert kernel.work.total.rotations <= 2 * shape[1]


@pytest.mark.parametrize("side", [2, 4, 16, 32, 64, 128])
def test_e2dm_is_within_its_formula(side):
    for kernel in all_kernels("e2dm", (side,) * 3, max(4096, side**2)):
        assert (kernel.work.depth, kernel.work.total.multiplications) == (3, side)
        assert kernel.work.total.rotations <= 3 * side + 5 * math.sqrt(side)
