"""Both IRs print, and their verifiers notice a fault. `conftest.py` runs those after every pass of every test."""

import logging
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.core.errors import InvalidIR
from hemm_torch.ir.graph import Graph, Linear


@pytest.fixture
def passes(monkeypatch):
    """Converts a model, and returns its IR after each pass by the pass's name."""
    found, handler = {}, logging.Handler()
    handler.emit = lambda record: found.setdefault(*record.args)
    logger = logging.getLogger("hemm_torch.compiler")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, handler])

    def convert(net, x, **options):
        return hemm.convert(net, x, security=None, **options), found

    return convert


def network():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.SiLU(), nn.Flatten(), nn.Linear(8, 3)).eval()


def operations(ir):
    return re.findall(r"^%\d+ = (\w+)", str(ir), re.MULTILINE)


def test_the_tensor_ir_keeps_shapes_operators_and_the_weights_themselves(passes):
    model, found = passes(network().bfloat16(), torch.randn(99, 1, 4, 4))
    assert re.search(r"%1 = conv2d\[2, 1, 3, 3\] +%0 +: \[2, 2, 2\] +# 0", str(found["trace"]))
    assert operations(found["fuse"]) == ["input", "conv2d", "pointwise", "linear"]
    held = []
    for node in found["fuse"].nodes:
        if isinstance(node, Linear):
            node.weights.mapped(lambda x: held.append((x.data_ptr(), x.dtype)) or x)
    assert {(model[i].weight.data_ptr(), torch.bfloat16) for i in (0, 4)} <= set(held)


def test_the_cipher_ir_shows_each_type(passes):
    _, found = passes(network(), torch.randn(1, 1, 4, 4), calibration=torch.randn(99, 1, 4, 4))
    assert operations(found["schedule"]) == [
        *("input", "MatrixProduct", "AddPlain", "EvaluateSeries", "MatrixProduct", "AddPlain")
    ]
    assert re.search(r"N=1024 slots 1 × \[1 × 3\], level 0, scale 2\^\d+", str(found["schedule"]))


def test_a_bootstrap_is_a_sequence_of_conversions(passes):
    _, found = passes(lambda x: x.tanh().tanh(), torch.rand(99, 3), bootstrap=True, tolerance=0.001)
    assert "ToCoefficients ModRaise ToSlots EvalMod" in " ".join(operations(found["schedule"]))


def with_result(operation, **changes):
    return replace(operation, result=operation.result._replace(type=replace(operation.result.type, **changes)))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda last: with_result(last, level=1),
        lambda last: with_result(last, scale=2 * last.result.type.scale),
        lambda last: with_result(last, ring=64),
        lambda last: with_result(last, layout=last.result.type.layout.with_features(4)),
        lambda last: replace(last, sources=(last.result,)),
        lambda last: replace(last, left=last.left + 1),
    ],
)
def test_a_faulty_program_is_noticed(spoil, passes):
    program = passes(nn.Linear(5, 3, bias=False), torch.randn(1, 5), algorithm="diagonal")[1]["schedule"]
    last = spoil(program.operations[-1])
    with pytest.raises(InvalidIR):
        replace(program, operations=(*program.operations[:-1], last), outputs=(last.result,)).verify()


def test_a_faulty_graph_is_noticed(passes):
    graph = passes(nn.Linear(5, 3), torch.randn(1, 5))[1]["fuse"]
    with pytest.raises(InvalidIR, match="does not suit its sources"):
        Graph(graph.inputs, (replace(graph.outputs[0], shape=(4,)),)).verify()
