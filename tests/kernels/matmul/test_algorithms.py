"""Each algorithm against a plain product, and its stated counts against the simulator's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from hemm_torch.backends.constants import Constants, EncryptedWeights
from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.simulate import Simulator
from hemm_torch.core.parameters import Parameters, find_primes
from hemm_torch.core.sparse import Matrix
from hemm_torch.ir.cipher import Context, ProgramBuilder
from hemm_torch.ir.weights import Dense
from hemm_torch.kernels.cost import CostModel
from hemm_torch.kernels.matmul import registry
from hemm_torch.kernels.matmul.choice import layer_call
from hemm_torch.kernels.matmul.operands import Side
from hemm_torch.kernels.matmul.slots.diagonal import Diagonal
from hemm_torch.kernels.matmul.task import Layer
from hemm_torch.kernels.transform import LinearTransform
from hemm_torch.layouts.tiling import Tiling
from hemm_torch.runtime.executor import execute
from tests.support import assert_converts, assert_matches, general_client

SLOTS = 32
base, rescaling, special = find_primes(2 * SLOTS, [50, 40, 50])
PARAMETERS = Parameters(2 * SLOTS, (base,), (rescaling,), (special,), 40)


@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.integers(0, 5),
    st.sampled_from([0, 0.02, 0.3, 1]),
    st.sampled_from(["blas", "diagonal", "encrypted"]),
    st.booleans(),
)
def test_product_and_counts(height, width, lane_bits, density, kind, hoists_sums):
    random = np.random.default_rng(height * width)
    weights = random.normal(size=(height, width)) * (random.random((height, width)) < density)
    source = Tiling(SLOTS, SLOTS if kind == "blas" else 2**lane_bits, width)
    target, encrypted = source.with_features(height), kind == "encrypted"
    layer = Layer(Dense(torch.from_numpy(weights)), np.arange(width)[None], source, target, hoists_sums=hoists_sums)
    simulator, side = Simulator(PARAMETERS), Side.ENCRYPTED_WEIGHTS if encrypted else Side.WEIGHTS
    call = layer_call(layer, CostModel(simulator, 1), "blas" if kind == "blas" else "diagonal", side)
    builder = ProgramBuilder(PARAMETERS)
    result = call.emit(builder, [builder.input(builder.slots(source, 1))], (layer.groups[None], layer.weights), 0)
    keys = KeyRequest(dict.fromkeys(call.kernel.work.steps, 2), 2)
    evaluator, rows = Evaluator(simulator, keys, keys), random.normal(size=(source.lanes, width))
    context = Context(evaluator, Constants(encrypted_weights=EncryptedWeights(evaluator) if encrypted else None))
    inputs = [evaluator.encrypt(source.pack(rows), 1)]
    execute(builder.finish([result]), context, inputs)
    simulator.counts_by_limbs.clear()
    (y,) = execute(builder.finish([result]), context, inputs)

    assert simulator.counts == call.kernel.work.total
    # Every slot is compared, as padding and repeats are part of the layout.
    slots = simulator.decrypt(None, y.items, PARAMETERS.scales[y.level])
    np.testing.assert_allclose(slots, target.pack(rows @ weights.T), atol=1e-8)


def test_rotations_grow_with_the_root_of_the_size():
    tiling = Tiling(4096, 1, 256)
    counts = LinearTransform.plan(Matrix.from_dense(np.ones((256, 256))), tiling, tiling).work.total
    assert (counts.rotations, counts.plain_multiplications) == (30, 256)


@pytest.mark.parametrize("algorithm", ["diagonal", "blas"])
@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(1, 1, 1), (5, 33, 17), (600, 20, 9)])
def test_forced_on_real_backends(algorithm, batch, inputs, outputs, backend_name):
    model = assert_converts(
        nn.Linear(inputs, outputs), torch.randn(batch, inputs), algorithm=algorithm, backend=backend_name
    )
    assert model.plan.steps[0].algorithm == algorithm


@pytest.mark.parametrize(("batch", "expected"), [(1, "diagonal"), (16, "diagonal"), (4096, "blas")])
def test_choice_follows_the_shape(batch, expected):
    step = hemm.convert(nn.Sequential(nn.Linear(200, 50), hemm.nn.EncSquare()), torch.randn(batch, 200)).plan.steps[0]
    assert step.algorithm == expected
    assert (step.counts["rotations"] == 0) == (expected == "blas")


def test_forced_by_layer():
    net = nn.Sequential(nn.Linear(5, 4), hemm.nn.EncSquare(), nn.Linear(4, 3))
    model = assert_converts(net, torch.randn(2, 5), algorithm={"0": "blas", "2": "diagonal"})
    assert [step.algorithm for step in model.plan.steps] == ["blas", None, "diagonal"]
    with pytest.raises(hemm.HemmError, match=r"\['fc'\].*\['0', '2'\]"):
        hemm.convert(net, torch.randn(2, 5), algorithm={"fc": "blas"})


def test_eager_products_go_through_the_registry():
    client, weights = general_client(), torch.randn(4, 3)
    few, many = torch.randn(2, 4), torch.randn(512, 4)
    assert_matches(client.decrypt(hemm.matmul(client.encrypt(few), weights, algorithm="diagonal")), few @ weights)
    assert_matches(client.decrypt(hemm.matmul(client.encrypt(many), weights, algorithm="blas")), many @ weights)
    with pytest.raises(hemm.HemmError, match=r"hemm\.convert.*These do: \['diagonal'\]"):
        hemm.matmul(client.encrypt(few), weights, algorithm="blas")
    with pytest.raises(hemm.HemmError, match="no algorithm 'fast'"):
        hemm.matmul(client.encrypt(few), weights, algorithm="fast")


def test_a_registered_algorithm_competes(monkeypatch):
    monkeypatch.setattr(registry, "_ALGORITHMS", dict(registry._ALGORITHMS))

    @hemm.register_algorithm
    class Boastful(Diagonal):
        name = "boastful"

        @property
        def work(self):
            return replace(super().work, counts={})

    assert "boastful" in hemm.algorithms()
    assert assert_converts(nn.Linear(9, 4), torch.randn(1, 9)).plan.steps[0].algorithm == "boastful"
    with pytest.raises(hemm.HemmError, match="already registered"):
        hemm.register_algorithm(type("Other", (Diagonal,), {}))
