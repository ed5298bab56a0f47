"""What autolog puts into a real store."""

import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlparse

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from tests.support import assert_matches, general_client, small

mlflow = pytest.importorskip("mlflow")

from hemm_torch.deploy.mlflow import autolog, figures  # noqa: E402


@pytest.fixture(autouse=True)
def _autolog(mlflow_store, tmp_path):
    mlflow.set_experiment(experiment_id=mlflow.create_experiment(str(tmp_path), (tmp_path / "artifacts").as_uri()))
    hemm.mlflow.autolog()


def runs():
    hemm.mlflow.flush()
    return mlflow.search_runs(output_format="list", order_by=["start_time"])


def history(run, name):
    metrics = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
    return [metric.value for metric in sorted(metrics, key=lambda metric: metric.step)]


def linear(**options):
    return small(nn.Linear(4, 2), torch.eye(4), **options)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.act = nn.Linear(4, 4), nn.SiLU()

    def forward(self, x):
        return self.act(self.query(x)) @ x.mT + 1


def test_a_round_trip_gets_a_run_of_its_own():
    net, x = Scores(), torch.rand(200, 3, 4)
    model, client = small(net, x[:1], calibration=x, precision=12)
    for batch in (1, 5):
        request = client.encrypt(x[:batch])
        response = model(request)
        assert_matches(client.decrypt(response), net(x[:batch]), 0.02)
    model(x)

    (run,) = runs()
    parameters, metrics = run.data.params, run.data.metrics
    assert mlflow.active_run() is None
    assert (run.info.run_name, run.info.status) == ("Scores", "FINISHED")
    assert parameters["plan/modulus_bits"] == str(model.plan.parameters.modulus_bits)
    assert (parameters["convert/precision"], parameters["convert/tolerance"]) == ("12", "0.01")
    assert mlflow.artifacts.load_text(f"{run.info.artifact_uri}/plan.txt").strip() == model.plan.details()
    assert history(run, "server/rows") == [1, 5]
    assert [len(history(run, f"{x}/seconds")) for x in ("convert", "keygen", "encrypt", "decrypt")] == [1, 1, 2, 2]
    assert (metrics["server/request_bytes"], metrics["server/response_bytes"]) == (request.nbytes, response.nbytes)
    assert metrics["rotations_by_layer/query"] == model.plan.steps[0].counts["rotations"] > 0
    assert metrics["memory/peak_bytes"] > 1e8
    assert {f"seconds_by_kind/{kind}" for kind in ("linear", "polynomial", "matmul")} <= set(metrics)


def test_time_goes_to_the_step_that_took_it(monkeypatch):
    """The clock ticks once a reading, and leaps during the user's `progress`, which must not count."""
    x, now, seen = torch.rand(200, 3, 4), [0], []
    model, client = small(Scores(), x[:1], calibration=x)
    monkeypatch.setattr(autolog, "perf_counter", lambda: now.append(now[-1] + 1) or now[-1])
    model(client.encrypt(x[:1]), progress=lambda step: seen.append(step) or now.append(now[-1] + 1000))

    metrics, steps = runs()[0].data.metrics, model.plan.steps
    assert seen == steps
    assert metrics["seconds_by_layer/act"] == metrics["seconds_by_kind/polynomial"] == 1
    for group in ("seconds_by_kind/", "seconds_by_layer/"):
        assert sum(value for name, value in metrics.items() if name.startswith(group)) == len(steps)
    assert metrics["server/seconds"] == len(steps) + 2


def test_a_step_that_gains_levels_is_a_bootstrap():
    assert figures.kind_of(replace(linear()[0].plan.steps[0], levels=(0, 9))) == "bootstrap"


@pytest.mark.parametrize("options", [{"scheme": "bfv"}, {"scheme": "elgamal"}, {"algorithm": "blas-mlwe"}], ids=str)
def test_every_kind_of_plan(options):
    x, weights = torch.randint(9, (4, 4)).double(), torch.randint(9, (4, 4)).double()
    model, client = small(lambda x: x @ weights, x, **options)
    model(request := client.encrypt(x))
    (run,) = runs()
    assert run.data.params["plan/scheme"] == options.get("scheme", "ckks")
    assert run.data.metrics["server/request_bytes"] == request.nbytes
    assert run.data.metrics["seconds_by_kind/linear"] > 0


def test_the_active_run_is_followed_and_then_left():
    x = torch.eye(4)
    with mlflow.start_run(run_name="mine"):
        mlflow.log_param("backend", "my own")
        (model, client), (other, _) = linear(), linear(precision=15)
        thread = threading.Thread(target=model, args=[client.encrypt(x)])
        thread.start()
        thread.join()
        assert mlflow.active_run().info.run_name == "mine"
    model(client.encrypt(x[:2]))

    mine, later = runs()
    assert [mine.data.params[f"{prefix}convert/precision"] for prefix in ("", "model2/")] == ["10", "15"]
    assert mine.data.params["model2/plan/scale_bits"] == str(other.plan.parameters.scale_bits)
    assert (history(mine, "server/rows"), history(later, "server/rows")) == ([4], [2])
    assert "plan/algorithms" in later.data.params


def test_models_with_equal_specs_are_kept_apart():
    net, x = nn.Linear(4, 2), torch.eye(4)
    (first, client), (second, _) = small(net, x), small(net, x)
    first(client.encrypt(x[:1]))
    second(client.encrypt(x[:2]))
    assert [history(run, "server/rows") for run in runs()] == [[1], [2]]


def test_a_hybrid_model_is_one_run_and_explain_none():
    x = torch.rand(8, 4)
    hemm.explain(2, 2, 2, security=None)
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    model = hemm.hybrid(net, x, layers=["0", "2"], security=None, client=lambda x: hemm.Client(x, insecure=True))
    model(x)
    (run,) = runs()
    assert {"hybrid/seconds", "0/server/seconds", "2/encrypt/seconds"} <= set(run.data.metrics)


def test_general_keys_are_logged_too():
    client = general_client.__wrapped__(depth=1)
    client.decrypt(client.encrypt(torch.ones(2)))
    assert runs()[0].data.params["plan/depth"] == "1"


def test_odd_layer_names_stay_names():
    net = nn.Sequential()
    net.add_module("/<b>'%$(x)//", nn.Linear(4, 2))
    model, client = small(net, torch.eye(4))
    model(client.encrypt(torch.eye(4)))
    assert "seconds_by_layer/__b_____x___" in runs()[0].data.metrics


def test_nothing_logged_depends_on_keys_inputs_or_results(tmp_path):
    """Two clients with different data leave the same record, but for time and memory."""
    net, example = nn.Linear(4, 2), torch.tensor([[-1.0, 0.123456, 0, 1]])
    for name in ("first", "second"):
        with mlflow.start_run(run_name=name):
            model, client = small(net, example, calibration=example)
            client.decrypt(model(client.encrypt(torch.rand(1, 4))))

    def record(run):
        measured = {name: x for name, x in run.data.metrics.items() if "seconds" not in name and "memory" not in name}
        files = {path.name: path.read_text() for path in Path(urlparse(run.info.artifact_uri).path).iterdir()}
        return run.data.params, measured, files, run.data.tags | {"mlflow.runName": ""}

    first, second = map(record, runs())
    assert first == second
    assert "server/response_bytes" in first[1]
    assert "0.123" not in str(first)


def test_a_failing_store_costs_only_a_warning(monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("the store is down")

    (model, client), x = linear(), torch.eye(4)
    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", fail)
    with pytest.warns(RuntimeWarning, match="could not log to MLflow: the store is down"):
        result, _ = client.decrypt(model(client.encrypt(x))), hemm.mlflow.flush()
    assert_matches(result, model.network(x))
    with pytest.warns(RuntimeWarning, match="the store is down"):
        hemm.convert(nn.Linear(4, 2), x, security=None)


def test_refusals_and_warnings_reach_the_caller():
    with pytest.raises(hemm.HemmError, match="convert takes an"):
        hemm.convert(None, torch.eye(4))
    with pytest.warns(UserWarning, match="calibrated on only") as caught:
        hemm.convert(Scores(), torch.rand(1, 3, 4), security=None)
    assert [warning.filename for warning in caught if warning.category is UserWarning] == [__file__]
    assert len(runs()) == 1


def test_it_can_be_switched_off():
    hemm.mlflow.autolog(disable=True)
    linear()
    assert runs() == []


def test_metrics_arrive_though_the_program_just_ends():
    program = (
        "import sys, hemm_torch as hemm; assert not {'mlflow', 'ray'} & set(sys.modules); hemm.mlflow.autolog(); "
        "hemm.Client(depth=0, bound=1.0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
    assert runs()[0].data.metrics["keygen/seconds"] > 0


def test_the_run_that_the_environment_names_is_left_to_the_user(monkeypatch):
    with mlflow.start_run() as planned:
        pass
    monkeypatch.setenv("MLFLOW_RUN_ID", planned.info.run_id)
    linear()
    with mlflow.start_run() as resumed:
        assert (resumed.info.run_id, resumed.data.params) == (planned.info.run_id, {})


def test_a_run_has_the_planned_precision_and_the_error_on_the_calibration():
    net, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(100, 4)
    model = hemm.convert(net, x[:1], calibration=iter(x.split(10)), precision=16, tolerance=0.05, security=None)
    (run,) = runs()
    figures = [run.data.metrics[f"plan/{name}"] for name in ("precision_bits", "calibration_rows", "calibration_error")]
    error = float((model(x) - net(x)).abs().max() / net(x).abs().max())
    assert figures == [16, 100, pytest.approx(error, rel=0.02)]
