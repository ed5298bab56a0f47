"""Models through MLflow's store, its registry and its pyfunc."""

import base64
import json

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from tests.support import assert_matches, small

mlflow = pytest.importorskip("mlflow")
yaml = pytest.importorskip("yaml")


@pytest.fixture(autouse=True)
def _experiment(mlflow_store, tmp_path):
    mlflow.set_experiment(experiment_id=mlflow.create_experiment(str(tmp_path), (tmp_path / "artifacts").as_uri()))


def test_registered_versions_keep_their_weights_and_keys(backend_name):
    x, nets = torch.eye(4), [nn.Linear(4, 2), nn.Linear(4, 3)]
    (first, client), (second, _) = (small(net, x, backend=backend_name) for net in nets)
    with mlflow.start_run() as run:
        hemm.mlflow.log_model(first, "first", registered_model_name=backend_name)
    info = hemm.mlflow.log_model(second, registered_model_name=backend_name)
    mlflow.MlflowClient().set_registered_model_alias(backend_name, "champion", info.registered_model_version)

    for uri in (f"models:/{backend_name}/1", f"runs:/{run.info.run_id}/first"):
        assert_matches(client.decrypt(hemm.mlflow.load_model(uri)(client.encrypt(x))), nets[0](x))
    for uri in (f"models:/{backend_name}@champion", f"models:/{backend_name}/latest", info.model_uri):
        client = hemm.Client(hemm.mlflow.load_spec(uri), insecure=True)
        assert_matches(client.decrypt(hemm.mlflow.load_model(uri)(client.encrypt(x))), nets[1](x))
    assert mlflow.get_logged_model(info.model_id).params["plan/backend"] == backend_name


def test_a_pyfunc_answers_each_row_under_its_own_keys():
    import pandas as pd

    def function(x, shift):
        return {"sum": x * x + shift}

    x = torch.rand(2, 3)
    model, first = small(function, {"x": x, "shift": hemm.plain(x)})
    clients = [first, hemm.Client(model.spec, insecure=True)]
    pyfunc = mlflow.pyfunc.load_model(hemm.mlflow.log_model(model).model_uri)
    answers = pyfunc.predict(pd.concat(hemm.mlflow.to_request(c.encrypt(x=x, shift=x), c.public_keys) for c in clients))
    for row, client in enumerate(clients):
        response = hemm.mlflow.from_response(answers[row : row + 1], client.public_keys)
        assert_matches(client.decrypt(response), function(x, x))
    assert isinstance(pyfunc.get_raw_model(), hemm.EncryptedModel)

    with pytest.raises(hemm.HemmError, match="not one row"):
        hemm.mlflow.from_response(answers, first.public_keys)
    with pytest.raises(hemm.HemmError, match="not encrypted"):
        hemm.mlflow.to_request(x, first.public_keys)
    with pytest.raises(hemm.HemmError, match=r"Give client\.public_keys"):
        hemm.mlflow.to_request(first.encrypt(x=x, shift=x), first)
    _, stranger = small(torch.square, x)
    with pytest.raises(hemm.HemmError, match="keys are for another model"):
        pyfunc.predict(hemm.mlflow.to_request(stranger.encrypt(x), stranger.public_keys))


def test_mlflows_scoring_server_carries_the_bytes(tmp_path):
    from mlflow.pyfunc import scoring_server

    net, x = nn.Linear(4, 2), torch.eye(4)
    model, client = small(net, x)
    hemm.mlflow.save_model(model, tmp_path / "saved")
    pyfunc = mlflow.pyfunc.load_model(str(tmp_path / "saved"))
    request = hemm.mlflow.to_request(client.encrypt(x), client.public_keys)
    body = json.dumps({"dataframe_records": request.map(lambda x: base64.b64encode(x).decode()).to_dict("records")})
    answer = scoring_server.invocations(body, "application/json", pyfunc, pyfunc.metadata.get_input_schema())
    assert_matches(client.decrypt(hemm.mlflow.from_response(json.loads(answer.response), client.public_keys)), net(x))


def test_a_hybrids_server_is_logged_and_its_client_is_not():
    net, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.rand(8, 4)
    options = {"layers": ["0"], "client": lambda spec: hemm.Client(spec, insecure=True)}
    model = hemm.hybrid(net, x, security=None, **options)
    server = hemm.mlflow.load_model(hemm.mlflow.log_model(model.server_model).model_uri)
    assert_matches(hemm.hybrid(net, x, server=server, **options)(x), net(x))
    with pytest.raises(hemm.HemmError, match="HybridModel cannot go to MLflow"):
        hemm.mlflow.log_model(model)


def test_requirements_name_no_package_that_anyone_could_publish(tmp_path):
    hemm.mlflow.save_model(small(torch.square, torch.ones(2))[0], tmp_path / "m", extra_pip_requirements=["./mine.whl"])
    requirements = (tmp_path / "m" / "requirements.txt").read_text()
    assert "hemm" not in requirements
    assert requirements.endswith("./mine.whl\n")
    conda = mlflow.models.Model.load(tmp_path / "m").flavors["python_function"]["env"]["conda"]
    assert yaml.safe_load((tmp_path / "m" / conda).read_text())["dependencies"][-1] == {"pip": requirements.split()}


def test_refusals_name_the_model(tmp_path):
    model, folder = small(torch.square, torch.ones(2))[0], tmp_path / "saved"
    with pytest.raises(hemm.HemmError, match="models:/missing/1 cannot be fetched"):
        hemm.mlflow.load_model("models:/missing/1")
    with pytest.raises(hemm.HemmError, match="saved cannot be fetched"):
        hemm.mlflow.load_model(folder)
    hemm.mlflow.save_model(model, folder)
    with pytest.raises(hemm.HemmError, match="not an empty folder"):
        hemm.mlflow.save_model(model, folder)

    (folder / "model.hemm").write_bytes((folder / "model.hemm").read_bytes()[:-9])
    with pytest.raises(hemm.HemmError, match=r"model\.hemm of .*saved"):
        hemm.mlflow.load_model(folder)
    assert hemm.mlflow.load_spec(folder).fingerprint == model.spec.fingerprint
    mlflow.models.Model().add_flavor("pytorch").save(str(folder / "MLmodel"))
    with pytest.raises(hemm.HemmError, match=r"flavors \['pytorch'\]"):
        hemm.mlflow.load_model(folder)
