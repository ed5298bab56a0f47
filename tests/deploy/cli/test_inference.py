import io
import re
import runpy
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import hemm_torch as hemm
from hemm_torch.core import progress
from hemm_torch.deploy.cli import main
from tests.deploy.cli.support import OUTPUTS, save
from tests.support import HAS_OPENFHE, assert_matches, needs_openfhe

ROOT = Path(__file__).parents[3]


def read(path):
    return torch.from_numpy(np.load(path))


def test_a_class_with_its_weights_matches_pytorch(shell, networks, backend_name):
    net, data = networks["Net"](hidden=5).eval(), save("data.npy", torch.rand(200, 6))
    save_file(net.state_dict(), "weights.safetensors")
    options = f"--weights weights.safetensors --example x.npy --calibration data.npy --backend {backend_name}"
    shell.prepare("'networks.py:Net(hidden=5)'", options)
    assert_matches(read(shell.infer("data.npy")), net(data), 0.012)
    assert hemm.load("keys.hemm").evaluator.backend.name == backend_name


@pytest.mark.parametrize(
    "options",
    [
        "--scheme bfv --backend tenseal",
        pytest.param("--scheme bfv --backend openfhe", marks=needs_openfhe),
        pytest.param("--scheme bgv --backend openfhe", marks=needs_openfhe),
        "--scheme bgv --backend simulate",
        "--scheme elgamal --curve p256",
        pytest.param("--scheme paillier", marks=pytest.mark.skipif(not find_spec("phe"), reason="needs the extra")),
    ],
)
def test_exact_schemes_stay_exact(shell, networks, options):
    x = save("x.npy", torch.randint(-20, 20, (4, 6)))
    shell.prepare("networks.py:whole", f"--example x.npy {options}")
    assert torch.equal(read(shell.infer()), networks["whole"](x))
    assert shell.report("plan model.hemm")["scheme"] == options.split()[1]


@pytest.mark.parametrize("client", ["", "--backend tenseal"], ids=["native", "seal"])
@pytest.mark.parametrize("under", ["--secret secret.hemm", "--keys keys.hemm"])
def test_secure_keys_of_either_library(shell, networks, client, under):
    assert shell.report(f"convert networks.py:linear --example x.npy {OUTPUTS}")["plan"]["security"] >= 128
    shell.report(f"keygen spec.hemm --secret secret.hemm --keys keys.hemm {client}")
    assert_matches(read(shell.infer(under=under)), networks["linear"](read("x.npy")))
    assert ("tenseal" in hemm.load("keys.hemm").evaluator.backend.name) == bool(client)


def test_a_large_product(shell):
    a, b = save("a.npy", torch.rand(8, 8)), save("b.npy", torch.rand(8, 8))
    shell.prepare("torch:matmul", "--example a.npy b.npy --algorithm blas-rgsw")
    assert_matches(read(shell.infer("a.npy b.npy")), a @ b)


@pytest.mark.parametrize("example", ["in.safetensors --plain mask", "tokens.npy mask.npy --plain 1"])
def test_several_inputs_and_outputs(shell, networks, example):
    tokens, mask = save("tokens.npy", torch.rand(4, 3, 5)), save("mask.npy", torch.rand(4, 3) < 0.6)
    save_file({"tokens": tokens, "mask": mask}, "in.safetensors")
    shell.prepare("networks.py:pooled", f"--example {example}")
    inputs = example.partition(" --")[0]
    found, wanted = load_file(shell.infer(inputs, output="y.safetensors")), networks["pooled"](tokens, mask)
    assert sorted(found) == ["parts.0", "parts.1", "sum"]
    assert_matches([found["sum"], found["parts.1"]], [wanted["sum"], wanted["parts"][1]])
    assert "the server can read them" in shell(f"encrypt {inputs} --secret secret.hemm -o x.hemm")[1]
    assert ".safetensors" in shell.error("decrypt y.hemm --secret secret.hemm -o y.npy")
    assert "The model takes the inputs" in shell.error("encrypt tokens.npy --secret secret.hemm -o x.hemm")


def test_named_inputs_are_never_taken_by_position(shell):
    def difference(left, right):
        return left - right

    left, right = save("left.npy", torch.rand(2, 3)), save("right.npy", torch.rand(2, 3))
    model = hemm.convert(difference, {"left": left, "right": right}, security=None)
    hemm.save(model, "model.hemm")
    hemm.save(model.spec, "spec.hemm")
    shell.report("keygen spec.hemm --secret secret.hemm --keys keys.hemm --insecure")
    assert "The model takes the inputs" in shell.error("encrypt left.npy right.npy --secret secret.hemm -o x.hemm")
    save_file({"left": left}, "left.safetensors")
    save_file({"right": right}, "right.safetensors")
    assert_matches(read(shell.infer("right.safetensors left.safetensors")), left - right)


def test_a_model_from_python_with_a_fixed_argument(shell):
    a, b = save("a.npy", torch.rand(2, 3)), save("b.npy", torch.rand(2, 3))
    model = hemm.convert(lambda a, factor, b: a * factor - b, (a, 3, b), security=None)
    hemm.save(model, "model.hemm")
    hemm.save(model.spec, "spec.hemm")
    shell.report("keygen spec.hemm --secret secret.hemm --keys keys.hemm --insecure")
    assert_matches(read(shell.infer("a.npy b.npy")), 3 * a - b)


def test_encrypted_weights(shell, networks):
    shell.prepare(options="--example x.npy --encrypt-weights")
    shell.report("encrypt --model model.hemm --keys keys.hemm -o hidden.hemm")
    assert_matches(read(shell.infer(model="hidden.hemm")), networks["linear"](read("x.npy")))
    with pytest.raises(hemm.HemmError, match="weights are encrypted"):
        hemm.load("hidden.hemm")(read("x.npy"))


def test_tied_weights_and_a_module_in_the_current_folder(shell):
    Path("tied_network.py").write_text(
        "from torch import nn\ndef build():\n    layer = nn.Linear(6, 6)\n    return nn.Sequential(layer, layer)\n"
    )
    layer = nn.Linear(6, 6)
    save_model(net := nn.Sequential(layer, layer), "weights.safetensors")
    shell.prepare("'tied_network:build()'", "--example x.npy --weights weights.safetensors")
    assert_matches(read(shell.infer()), net(read("x.npy")))
    assert str(Path.cwd()) not in sys.path


@pytest.mark.parametrize("lookup", ["server", "client"])
def test_token_ids_are_looked_up_on_either_side(shell, lookup):
    Path("words.py").write_text(
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))\n"
    )
    save_model(net := nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), "weights.safetensors")
    ids = save("ids.npy", torch.arange(9).reshape(3, 3))
    shell.prepare("'words.py:build()'", f"--example ids.npy --weights weights.safetensors --lookup {lookup}")
    assert_matches(read(shell.infer("ids.npy")), net(ids))
    features = [x.arrangement.features for x in hemm.load("spec.hemm").inputs.values()]
    assert [count % 9 == 0 for count in features] == [lookup == "server"]


def test_doubles_of_any_byte_order_and_printed_values(shell, networks):
    x = read("x.npy")
    np.save("x.npy", np.asfortranarray(x.numpy().astype(">f8")))
    shell.prepare()
    shell.infer()
    values = shell.report("decrypt y.hemm --secret secret.hemm")["values"]
    assert_matches(torch.tensor(values["output"]), networks["linear"](x))


def test_the_plan_is_the_librarys(shell):
    options = "--batch-sizes 1 --precision 14 --algorithm 0=diagonal --algorithm 3=diagonal --no-bootstrap"
    converted = shell.report(f"convert 'networks.py:build()' --example x.npy {OUTPUTS} {options}")
    plan = hemm.convert(
        runpy.run_path("networks.py")["build"]().eval(),
        read("x.npy"),
        batch_sizes=1,
        precision=14,
        algorithm={"0": "diagonal", "3": "diagonal"},
    ).plan
    assert shell("plan model.hemm")[1] == f"{plan}\n"
    data = shell.report("plan model.hemm")
    assert data == converted["plan"]
    assert (data["modulus_bits"], data["key_bytes"]) == (plan.parameters.modulus_bits, plan.key_bytes)
    assert [step["counts"] for step in data["schedules"][0]["steps"]] == [dict(step.counts) for step in plan.steps]


def test_a_hybrid_has_a_plan_for_each_layer(shell, networks):
    server = hemm.hybrid(networks["Net"]().eval(), read("x.npy"), layers=["0", "3"]).server_model
    hemm.save(server, "model.hemm")
    hemm.save(server.specs, "spec.hemm")
    assert list(shell.report("plan model.hemm")["layers"]) == ["0", "3"]
    assert "hybrid" in shell.error("keygen spec.hemm --secret secret.hemm --keys keys.hemm")
    assert "serve" in shell.error("run model.hemm x.hemm --keys keys.hemm -o y.hemm")


@pytest.mark.skipif(not find_spec("mlflow"), reason="needs the extra")
@pytest.mark.usefixtures("mlflow_store")
def test_a_registered_model(shell, networks):
    net, x = networks["linear"], read("x.npy")
    hemm.mlflow.log_model(hemm.convert(net, x), registered_model_name="from-the-shell")
    shell.report("keygen models:/from-the-shell/1 --secret secret.hemm --keys keys.hemm")
    assert_matches(read(shell.infer(model="models:/from-the-shell/1")), net(x))
    assert "cannot be fetched" in shell.error("plan models:/from-the-shell/2")


def test_the_manuals_commands(shell):
    page = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    code, script = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "sh"))
    exec(code, scope := {})
    for line in re.findall(r"^hemm-torch (.*)", script.replace("\\\n", ""), re.MULTILINE):
        assert shell(line)[0] == 0
    assert_matches(read("y.npy"), scope["net"](read("x.npy")), 0.03)


def test_explain(shell):
    found, wanted = shell.report("explain 4 8 2 --plain right"), hemm.explain(4, 8, 2, plain="right")
    assert found["chosen"] == wanted.chosen
    assert [(x["algorithm"], x["seconds"]) for x in found["candidates"]] == [(x.algorithm, x.seconds) for x in wanted]


def test_info_lists_openfhe_only_where_it_works(shell):
    threads = torch.get_num_threads()
    try:
        found = shell.report("info --threads 3")
    finally:
        torch.set_num_threads(threads)
    assert found["threads"] == 3
    assert found["backends"]["ckks"][0] == "native"
    assert ("openfhe" in found["backends"]["bgv"]) == ("openfhe" not in found["missing"]) == HAS_OPENFHE
    assert found["vector_instructions"] in shell("info")[1]


def test_a_terminal_sees_progress_during_a_step(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "Running:  25%" in text:
                shown.set()
            return super().write(text)

    shown = threading.Event()
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.01)
    with progress.progress("Running", 4) as bar:
        bar.update(1)
        assert shown.wait(60)


def test_a_plan_prints_on_an_ascii_terminal(shell, monkeypatch):
    shell.prepare()
    wanted = shell("plan model.hemm")[1].encode("ascii", "replace")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", newline="\n"))
        assert main(["plan", "model.hemm"]) == 0
    assert terminal.buffer.getvalue() == wanted
