"""The circuits, on plain integers."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hemm_torch.backends.additive.parameters import ElGamalParameters
from hemm_torch.backends.registry import open_backend
from hemm_torch.core.sparse import Matrix
from hemm_torch.ir.weights import Sparse
from hemm_torch.kernels.cost import CostModel
from hemm_torch.kernels.matmul.additive.cussen import cheapest_compression, compressions
from hemm_torch.kernels.matmul.additive.kernel import CircuitKernel
from hemm_torch.kernels.matmul.choice import choose_kernel
from hemm_torch.kernels.matmul.registry import registered
from hemm_torch.kernels.matmul.task import Layer, Task
from hemm_torch.layouts.tiling import Tiling

SIZES = st.integers(1, 19)


def kernel_for(weights, vectors=1, forced=None):
    weights = Sparse(Matrix.from_dense(np.array(weights, dtype=float)), "linear")
    target, source = (Tiling(1, 1, size) for size in weights.shape)
    layer = Layer(weights, np.arange(source.features)[None], source, target, rows=vectors)
    backend = open_backend("auto", ElGamalParameters(value_bits=8, curve="p256"))
    return choose_kernel(Task.of_layer(layer), CostModel(backend), forced)


@pytest.mark.parametrize("name", registered(CircuitKernel))
@given(SIZES, SIZES, SIZES, st.sampled_from([1, 4, 8, 16, 36]), st.sampled_from([0, 0.2, 1]), st.integers(0, 99))
def test_a_circuit_gives_the_product_in_the_operations_that_it_states(name, n, m, p, bits, density, seed):
    random = np.random.default_rng(seed)
    weights = random.integers(-(2**bits), 2**bits, (n, m)) * (random.random((n, m)) < density)
    circuit = kernel_for(weights, p, name).circuit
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
    weights = np.random.default_rng(0).integers(0, 256, (128, 128))
    kernels = [kernel_for(weights, 128, name) for name in registered(CircuitKernel)]
    points = {x.name: 2 * x.runs * x.circuit.operations for x in kernels}
    assert points["cussen"] < 8_323_072 < points["additive-strassen"] < points["additive-schoolbook"] <= 71_270_400
    assert points["additive-schoolbook"] > 8.6 * points["cussen"]
    assert kernel_for(weights, 128).name == "cussen"


def test_the_planner_picks_strassen_where_its_factors_cancel():
    weights = [[12345, -12345], [12345, -12345]]
    assert kernel_for(weights, 2).name == "additive-strassen"
    assert kernel_for(weights, 1).name == "cussen"
