import shlex
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import hemm_torch as hemm
from hemm_torch.deploy.cli import client, main, planning
from hemm_torch.deploy.cli.messages import with_flags
from tests.deploy.cli.support import OUTPUTS, save

KEYGEN = "keygen spec.hemm --secret secret.hemm --keys keys.hemm --insecure"


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_a_secret_is_replaced_only_when_asked(shell, monkeypatch):
    shell.prepare()
    shell.infer()
    Path("link.npy").symlink_to("secret.hemm")
    Path("copy.hemm").write_bytes(Path("secret.hemm").read_bytes())
    before = contents()
    assert stat.S_IMODE(Path("secret.hemm").stat().st_mode) == 0o600
    with monkeypatch.context() as patch:
        patch.setattr(client, "Client", None)  # The refusal comes before the keys are made.
        assert "pass --overwrite" in shell.error(KEYGEN)
    for line in [
        "keygen spec.hemm --secret new.hemm --keys secret.hemm --insecure --overwrite",
        "keygen spec.hemm --secret secret.hemm --keys ./secret.hemm --insecure --overwrite",
        "keygen spec.hemm --secret secret.hemm --keys missing/keys.hemm --insecure --overwrite",
        "convert networks.py:linear --example x.npy -o new.hemm --spec secret.hemm",
        "encrypt x.npy --keys keys.hemm -o secret.hemm",
        "run model.hemm x.hemm --keys keys.hemm -o secret.hemm",
        "decrypt y.hemm --secret copy.hemm -o link.npy",
        "run model.hemm x.hemm --keys keys.hemm -o model.hemm",
    ]:
        shell.error(line)
    assert contents() == before
    shell.report(f"{KEYGEN} --overwrite")
    assert "keys" in shell.error("decrypt y.hemm --secret secret.hemm")


@pytest.mark.parametrize("options", ["--security none", "--backend simulate"])
def test_an_insecure_spec_needs_a_flag(shell, options):
    shell.report(f"convert networks.py:linear --example x.npy {OUTPUTS} {options}")
    assert "pass --insecure in a test" in shell.error(KEYGEN.removesuffix(" --insecure"))
    assert not Path("secret.hemm").exists()
    shell.report(KEYGEN)
    assert "pass --insecure in a test" in shell.error("encrypt x.npy --keys keys.hemm -o x.hemm")
    assert not Path("x.hemm").exists()
    shell.report("encrypt x.npy --keys keys.hemm -o x.hemm --insecure")


def test_rows_out_of_range_are_named_or_clipped_or_nan(shell):
    x = save("data.npy", torch.randn(300, 8))
    hemm.save(model := hemm.convert(torch.nn.LayerNorm(8), x[:1], calibration=x, security=None), "model.hemm")
    hemm.save(model.spec, "spec.hemm")
    shell.report(KEYGEN)
    rows = save("rows.npy", x[:3] * torch.tensor([[1], [0.05], [1]]))
    rows[2, 0] = 99
    save("rows.npy", rows)
    encrypt, decrypt = "encrypt rows.npy --secret secret.hemm -o x.hemm", "decrypt y.hemm --secret secret.hemm -o y.npy"
    assert "row 2" in shell.error(encrypt)
    assert "clipped to the allowed range in row 2" in shell(f"{encrypt} --out-of-range clip")[2]
    shell.report("run model.hemm x.hemm --keys keys.hemm -o y.hemm")
    assert "row 1" in shell.error(decrypt)
    shell.report(f"{decrypt} --out-of-range nan")
    assert np.isnan(np.load("y.npy")).all(1).tolist() == [False, True, False]


def test_wrong_files_are_named(shell):
    shell.prepare()
    shell.infer()
    shell.report("convert networks.py:linear --example x.npy -o other.hemm --spec other-spec.hemm")
    Path("cut.hemm").write_bytes(Path("x.hemm").read_bytes()[:-9])
    hemm.save(torch.rand(20, 6), "plain.hemm")
    save("far.npy", torch.full((1, 6), 50.0))
    save("flat.npy", torch.rand(5))
    for line, message in {
        "run model.hemm cut.hemm --keys keys.hemm": "cut.hemm is truncated",
        "run model.hemm plain.hemm --keys keys.hemm": "plain.hemm holds nothing encrypted",
        "run model.hemm x.hemm --keys secret.hemm": "secret.hemm holds a secret key",
        "run model.hemm y.hemm --keys keys.hemm": "was not encrypted as this input",
        "run other.hemm x.hemm --keys keys.hemm": "keys.hemm is for another model",
        "run spec.hemm x.hemm --keys keys.hemm": "spec.hemm holds a spec, not a model",
        "run absent.hemm x.hemm --keys keys.hemm": "absent.hemm cannot be read",
        "encrypt far.npy --secret secret.hemm": "50",
        "encrypt flat.npy --secret secret.hemm": "(5,)",
        "encrypt x.npy x.npy --secret secret.hemm": "The model takes the inputs [0]",
        "encrypt --model model.hemm --keys keys.hemm": "--encrypt-weights",
    }.items():
        assert message in shell.error(f"{line} -o out.hemm")
    assert not Path("out.hemm").exists()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_arrays_that_are_not_plain_numbers(shell):
    np.save("pickled.npy", np.array([Payload()]), allow_pickle=True)
    torch.save(Payload(), "pickled.pt")
    np.save("text.npy", np.array(["a"]))
    with Path("huge.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": (2**40, 6)})
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:40])
    Path("renamed.npy").write_bytes(Path("pickled.pt").read_bytes())
    Path("broken.safetensors").write_bytes(b"\xff" * 64)
    save_file({}, "none.safetensors")
    names = "pickled.npy pickled.pt text.npy huge.npy cut.npy renamed.npy broken.safetensors none.safetensors no.npy"
    for name in names.split():
        assert name in shell.error(f"convert networks.py:linear --example {name} {OUTPUTS}")
    assert "may run code" in shell.error(f"convert networks.py:Net --weights pickled.pt --example x.npy {OUTPUTS}")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("networks.py", "does not name a network"),
        ("'networks.py:Net(print(1))'", "literal arguments"),
        ("networks.py:absent", "defines no 'absent'"),
        ("absent.py:net", "FileNotFoundError"),
        ("'networks.py:Net(depth=2)'", "unexpected keyword argument"),
        ("networks.py:Net", "weights would be random"),
        ("networks.py:build", "give 'networks.py:build()'"),
        ("networks.py:Net --weights other.safetensors", "does not fit"),
        ("networks.py:whole --weights other.safetensors", "takes no weights"),
        ("networks.py:unsupported", "cumprod"),
        ("networks.py:linear --plain mask", "--plain names ['mask']"),
        ("networks.py:linear --algorithm blas --algorithm diagonal", "Give it once"),
        ("networks.py:linear --precision 0", "--precision 0.0 is not valid"),
        ("networks.py:linear --bits 8", "--scheme ckks does not quantize. Leave out --bits, or"),
    ],
)
def test_networks_and_options(shell, network, message):
    save_file({"0.weight": torch.rand(2, 2)}, "other.safetensors")
    assert message in shell.error(f"convert {network} --example x.npy {OUTPUTS}")


@pytest.mark.parametrize(
    "line",
    ["", "fly", "plan", "explain 1 2 0", "info --threads 0", "encrypt x.npy -o x.hemm", f"{KEYGEN} --over"],
)
def test_misuse_is_one_line_too(shell, line):
    assert "--help" in shell.error(line, status=2)


@pytest.mark.parametrize(
    "command", ["convert", "plan", "keygen", "encrypt", "run", "decrypt", "serve", "explain", "info"]
)
def test_help(shell, command):
    status, output, _ = shell(f"{command} --help")
    assert status == 0
    assert "--json" in output


def test_a_warning_is_one_line_with_a_flag(shell):
    save("one.npy", torch.rand(1, 6))
    status, _, errors = shell(f"convert 'networks.py:build()' --example one.npy {OUTPUTS}")
    assert status == 0
    assert errors.splitlines()[-1].startswith("warning: ")
    assert "Pass --calibration with" in errors


def test_a_name_stays_text(shell):
    assert "a b\\x1b[2J" in shell.error("plan " + shlex.quote("a\nb\x1b[2J"))
    assert with_flags("runs/bits=3/x.npy is odd") == "runs/bits=3/x.npy is odd"


def test_faults_and_interruptions(shell, monkeypatch):
    def failing(error):
        def explain(*args, **options):
            raise error

        monkeypatch.setattr(planning, "explain", explain)

    failing(KeyboardInterrupt)
    assert "Interrupted" in shell.error("explain 1 1 1", status=130)
    failing(ZeroDivisionError("odd"))
    assert shell("explain 1 1 1") == (1, "", "error: ZeroDivisionError: odd. Add --traceback to see where.\n")
    with pytest.raises(ZeroDivisionError):
        main(["explain", "1", "1", "1", "--traceback"])
