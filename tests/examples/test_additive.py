import json
import sys

import pytest

from examples.mnist import additive as demo
from experiments.additive_tables import __main__ as additive_tables
from experiments.additive_tables import targets
from experiments.additive_tables.jobs import AdditiveProduct
from experiments.harness import command
from experiments.harness.bench import Bench
from experiments.works.products import Shape


def logged_by(script, logger, function, arguments, monkeypatch, tmp_path):
    logged = {}
    monkeypatch.setattr(logger, function, lambda *_, **run: logged.update(run))
    monkeypatch.setattr(sys, "argv", ["script", *arguments.split(), "--output", str(tmp_path)])
    script.main()
    return logged


@pytest.mark.usefixtures("mlflow_store")
def test_the_linear_classifier_gives_the_quantized_logits(monkeypatch, tmp_path, capsys):
    metrics = logged_by(demo, demo, "log_results", "--digits 20", monkeypatch, tmp_path)["metrics"]
    assert metrics["exact_logits"] == metrics["agreement"] == 1
    assert metrics["accuracy"] >= 0.8
    assert metrics["batch/request_bytes"] == 20 * 784 * 64
    assert "Quantized to 8 bits" in capsys.readouterr().out


def test_the_tables_and_targets_stand_beside_the_papers(monkeypatch, tmp_path):
    monkeypatch.setattr(targets, "LADDER_SIDE", 8)
    monkeypatch.setattr(targets, "PAILLIER_SHAPE", Shape(2, 3, 2))
    arguments = "--tables 1 2 6 9 10 --targets counts ladder paillier --largest 8"
    logged = logged_by(additive_tables, command, "log_run", arguments, monkeypatch, tmp_path)
    results = json.loads(logged["artifacts"][0].read_text())

    multiplications, _, points, seconds, speedups = results["tables"].values()
    assert multiplications[4]["n"] == "128"
    assert float(multiplications[4]["16 bits"].removesuffix(" (11)")) == pytest.approx(11, abs=0.5)
    assert points[0]["cussen"].endswith("(3,328)")
    assert len(seconds) == len(speedups) == 4
    assert [verdict["met"] for verdict in results["targets"][:2]] == [True, True]
    assert logged["metrics"]["2x3x2/8-bit/cussen/paillier/request_bytes"] == 6 * 768


def test_a_product_is_measured_exactly():
    (run,) = Bench().measure(AdditiveProduct(Shape(3, 4, 5), 8), apart=False)
    assert (run.precision_bits, run.response_bytes) == (None, 15 * 64)
