"""The circuits, on plain integers."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hemm_torch.core.sparse import Matrix
from hemm_torch.kernels.matmul.additive.choice import additive_algorithms, choose_additive
from hemm_torch.kernels.matmul.additive.cussen import cheapest_compression, compressions
from hemm_torch.kernels.matmul.algorithm import WholeMap

SIZES = st.integers(1, 19)


def problem_of(weights, vectors=1):
    return WholeMap(Matrix.from_dense(np.array(weights, dtype=float)), vectors)


@pytest.mark.parametrize("name", additive_algorithms())
@given(SIZES, SIZES, SIZES, st.sampled_from([1, 4, 8, 16, 36]), st.sampled_from([0, 0.2, 1]), st.integers(0, 99))
def test_a_circuit_gives_the_product_in_the_operations_that_it_states(name, n, m, p, bits, density, seed):
    random = np.random.default_rng(seed)
    weights = random.integers(-(2**bits), 2**bits, (n, m)) * (random.random((n, m)) < density)
    circuit = choose_additive(problem_of(weights, p), name).circuit
    xs, calls = random.integers(-1000, 1000, (circuit.inputs // m, m)), []

    def counted(operation):
        return lambda *operands: calls.append(operation) or operation(*operands)

    results = circuit.interpret(xs.ravel().tolist(), 0, counted(operator.add), operator.neg, counted(operator.mul))
    assert results == (xs @ weights.T).ravel().tolist()
    assert calls.count(operator.mul) == circuit.counts["plain_multiplications"]
    # Negating a row with only negative weights is stated as a subtraction.
    assert 0 <= circuit.counts["additions"] - calls.count(operator.add) <= circuit.code[:, 0].tolist().count(1)


def test_compression_sorts_and_takes_differences():
    rounds = list(compressions([30, 0, 7, 21, 7, 16]))[-1].rounds
    assert rounds == [[7, 16, 21, 30], [5, 7, 9], [2, 5], [2, 3], [1, 2], [1]]


def test_the_rounds_follow_the_weights():
    assert len(cheapest_compression([1000]).rounds) == 1
    assert len(cheapest_compression(range(1, 128)).rounds) == 2
    # The second round shortens the ladder, and further ones would only take 1 off at a time.
    assert cheapest_compression([1, 2**40]).rounds == [[1, 2**40], [1, 2**40 - 1]]


def test_cussen_takes_fewer_operations_than_the_paper_and_the_planner_picks_it():
    problem = problem_of(np.random.default_rng(0).integers(0, 256, (128, 128)), 128)
    points = {name: 2 * choose_additive(problem, name).operations for name in additive_algorithms()}
    assert points["cussen"] < 8_323_072 < points["additive-strassen"] < points["additive-schoolbook"] <= 71_270_400
    assert points["additive-schoolbook"] > 8.6 * points["cussen"]
    assert choose_additive(problem).name == "cussen"


def test_the_planner_picks_strassen_where_its_factors_cancel():
    weights = [[12345, -12345], [12345, -12345]]
    assert choose_additive(problem_of(weights, 2)).name == "additive-strassen"
    assert choose_additive(problem_of(weights, 1)).name == "cussen"
