"""Calibration of large models, which these tests make small ones count as."""

import numpy as np
import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.compiler import pipeline, precision
from hemm_torch.compiler.approximate import error_meter
from hemm_torch.compiler.calibrate import inputs, observation
from hemm_torch.ir.graph import MatMul, Pointwise
from tests.support import assert_matches, small


@pytest.fixture
def dtypes(monkeypatch):
    """Makes every model large, and lists the dtype that each calibration runs in."""
    monkeypatch.setattr(precision, "_PRODUCTS_IN_DOUBLES", 0)
    found, find_ranges = [], pipeline.find_ranges

    def noting(*arguments, **options):
        ranges = find_ranges(*arguments, **options)
        found.extend(values.dtype for values in ranges.results.values())
        return ranges

    monkeypatch.setattr(pipeline, "find_ranges", noting)
    return found


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True), torch.randn(60, 4, 4)


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.SiLU(), nn.AvgPool2d(2), nn.Flatten()), torch.randn(60, 1, 6, 6)


@pytest.mark.parametrize("build", [encoder, convolutional])
def test_a_large_model_is_calibrated_in_its_own_precision(dtypes, build):
    net, data = build()
    model, client = small(net.eval(), data[:1], calibration=data)
    assert dtypes == [np.float32]
    assert_matches(client.decrypt(model(client.encrypt(data[:1]))), net(data[:1]), 0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 0.01), (torch.float32, 1e-5)])
def test_doubles_are_kept_where_they_matter(dtypes, dtype, tolerance):
    net, data = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(dtype), torch.randn(50, 4, dtype=dtype)
    hemm.convert(net, data[:1], calibration=data, tolerance=tolerance, security=None)
    assert dtypes == [np.float64]


def test_calibration_runs_the_model_once_unless_its_scores_do_not_fit(monkeypatch):
    (net, data), rows, problems, evaluate = encoder(), [], [], MatMul.evaluate

    class Calibrated(Exception):
        pass

    def stop(graph, _, ranges, *rest, **options):
        # Proofs run single rows of bounds.
        problems.append((sum(count for count in rows if count > 1), [ranges.seen[node] for node in graph.nodes]))
        raise Calibrated

    monkeypatch.setattr(inputs, "_VALUES_AT_ONCE", 640)
    monkeypatch.setattr(MatMul, "evaluate", lambda node, *x: rows.append(len(x[0])) or evaluate(node, *x))
    monkeypatch.setattr(pipeline, "observe", lambda *x: rows.clear() or observation.observe(*x))
    monkeypatch.setattr(pipeline, "choose_polynomials", stop)
    for room in (2**30, 30 * 2 * 4 * 4 * 8):
        monkeypatch.setattr(observation, "_MOST_KEPT_BYTES", room)
        with pytest.raises(Calibrated):
            hemm.convert(net.eval(), data[:1], calibration=data, security=None)
    (once, ranges), (again, same_ranges) = problems
    assert once == 2 * len(data) < again < 3 * len(data)
    assert ranges == same_ranges


@pytest.mark.parametrize("slow_products", [0, 2**60])
def test_every_batch_of_the_calibration_meets_the_tolerance(monkeypatch, slow_products):
    monkeypatch.setattr(error_meter, "_SLOW_PRODUCTS", slow_products)
    monkeypatch.setattr(inputs, "_VALUES_AT_ONCE", 64)
    monkeypatch.setattr(error_meter, "_MOST_ROWS", 1)
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)).eval()
    data = torch.randn(100, 4) * torch.linspace(0.1, 3, 100)[:, None]
    model = hemm.convert(net, data[:1], calibration=data, security=None, precision=16)
    assert_matches(model.emulate(data), net(data), 0.0101)


def test_a_bootstrap_leaves_room_for_the_exponentials_of_a_softmax(monkeypatch):
    problems, choose_plan = [], pipeline.choose_plan
    monkeypatch.setattr(pipeline, "choose_plan", lambda problem: problems.append(problem) or choose_plan(problem))
    scores, keep = torch.randn(50, 8), torch.arange(8).expand(50, 8) < torch.randint(1, 9, (50, 1))
    hemm.convert(hemm.nn.EncSoftmax(), (scores[:1], keep[:1]), calibration=(scores, keep), security=None)
    graph, ranges = problems[0].graph, problems[0].ranges
    rooms = [ranges.bootstrap_bound(node) / ranges.allowed[node].magnitude for node in graph.nodes]
    exponential, reciprocal, *_ = (i for i, node in enumerate(graph.nodes) if isinstance(node, Pointwise))
    # That is the masked exponentials and their sum too, however many steps the mask takes.
    assert reciprocal > exponential + 2
    assert rooms == [1] * exponential + [2] * (reciprocal - exponential) + [1] * (len(rooms) - reciprocal)
