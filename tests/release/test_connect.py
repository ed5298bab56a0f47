"""A server of the current code, on a model of format 1, answers clients that still run the release."""

import importlib.machinery
import io
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import hemm_torch as hemm
from tests.release.support import FIXTURES, RELEASE, assert_right, record_of

CLIENT = """
import importlib.util
import sys
from pathlib import Path

import torch

release, url, inputs, results = sys.argv[1:]
extension = importlib.util.spec_from_file_location("hemm_torch._native", next(Path(release).glob("*/_native.*so")))
native = sys.modules[extension.name] = importlib.util.module_from_spec(extension)
extension.loader.exec_module(native)
# The release imports this name for its server's annotations.
native.Diagonal = None

import hemm_torch as hemm

with hemm.connect(url, token="sesame", timeout=120, retry_seconds=0) as remote:
    torch.save([remote(*given) for given in torch.load(inputs)], results)
for name, module in list(sys.modules.items()):
    if name.split(".")[0] == "hemm_torch":
        assert Path(module.__file__).resolve().is_relative_to(Path(release).resolve()), module
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Gives a folder with the release's Python code, and the checkout's extension inside it."""
    if not shutil.which("git"):
        pytest.skip("the release's code comes from git, which is not installed")
    command = ["git", "archive", "--format=zip", RELEASE, "hemm_torch"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}, the release: {archive.stderr.decode().strip()}")
    folder = tmp_path_factory.mktemp("release")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    built = (Path(hemm.__file__).with_name(f"_native{suffix}") for suffix in importlib.machinery.EXTENSION_SUFFIXES)
    shutil.copy(next(path for path in built if path.exists()), folder / "hemm_torch")
    return folder


@pytest.mark.parametrize("name", ["batch-sizes", "blas-mlwe"], ids=["slots", "coefficients"])
def test_a_client_of_the_release_gets_right_answers(name, release, tmp_path):
    pytest.importorskip("tenseal")  # The release cannot be imported without it.
    record, inputs, results = record_of(name), tmp_path / "inputs.pt", tmp_path / "results.pt"
    torch.save([given for given, _ in record["calls"]], inputs)
    with hemm.serving(hemm.load(FIXTURES / f"{name}.model"), token="sesame") as url:
        client = subprocess.run(
            [sys.executable, "-c", CLIENT, release, url, inputs, results],
            cwd=release,
            env={**os.environ, "PYTHONPATH": str(release)},
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
    assert client.returncode == 0, client.stderr
    for actual, (_, expected) in zip(torch.load(results), record["calls"], strict=True):
        assert_right(actual, expected, record["tolerance"])
