import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

from hemm_torch.deploy.cli import serving
from hemm_torch.deploy.http import protocol
from tests.deploy.cli.support import OUTPUTS
from tests.support import assert_matches

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv(serving.TOKEN_VARIABLE, raising=False)


def test_a_process_serves_the_files_of_the_other_commands(shell, networks):
    pytest.importorskip("fastapi")
    shell.report(f"convert networks.py:linear --example x.npy {OUTPUTS}")
    shell.report("keygen spec.hemm --secret secret.hemm --keys keys.hemm")
    shell.report("encrypt x.npy --secret secret.hemm -o x.hemm")
    keys = Path("keys.hemm").read_bytes()
    digest = hashlib.sha256(keys).hexdigest()

    command = [sys.executable, "-m", "hemm_torch", "serve", "model.hemm", "--port", "0", "--json"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), serving.TOKEN_VARIABLE: "sesame"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
        try:
            with httpx.Client(
                base_url=json.loads(server.stdout.readline())["url"], timeout=None, trust_env=False
            ) as http:
                assert http.base_url.host == "127.0.0.1"
                assert http.get(protocol.SPEC).status_code == 401
                http.headers["Authorization"] = "Bearer sesame"
                assert http.get(protocol.SPEC).content == Path("spec.hemm").read_bytes()
                http.put(protocol.KEYS.format(digest=digest), content=keys).raise_for_status()
                answer = http.post(protocol.RUN.format(digest=digest), content=Path("x.hemm").read_bytes())
        finally:
            server.terminate()
    assert server.returncode == 0
    Path("y.hemm").write_bytes(answer.content)
    values = shell.report("decrypt y.hemm --secret secret.hemm")["values"]["output"]
    assert_matches(torch.tensor(values), networks["linear"](torch.from_numpy(np.load("x.npy"))))


def test_the_flags_reach_the_server(shell, monkeypatch):
    given = {}
    monkeypatch.setattr(serving, "serve", lambda model, **options: given.update(options))
    monkeypatch.setenv(serving.TOKEN_VARIABLE, "from-the-environment")
    Path("token.txt").write_text("from-the-file\n")
    shell.prepare()
    flags = "--token-file token.txt --certificate c.pem --private-key k.pem --key-directory keys --max-queued 3"
    assert shell(f"serve model.hemm {flags}")[0] == 0
    assert (given["token"], given["max_queued"]) == ("from-the-file", 3)
    assert [given[name].name for name in ("certificate", "private_key", "key_directory")] == ["c.pem", "k.pem", "keys"]


def test_refusals(shell, monkeypatch):
    shell.prepare()
    Path("empty.txt").write_text("\n")
    Path("words.txt").write_text("open sesame")
    assert "Convert with --security 128" in shell.error("serve model.hemm --port 0")
    assert "empty.txt is empty" in shell.error("serve model.hemm --token-file empty.txt")
    assert "absent.txt cannot be read" in shell.error("serve model.hemm --token-file absent.txt")
    assert "sesame" not in shell.error("serve model.hemm --token-file words.txt")
    shell.error("serve model.hemm --token sesame", status=2)
    monkeypatch.setenv(serving.TOKEN_VARIABLE, "")
    assert "HEMM_TORCH_TOKEN is empty" in shell.error("serve model.hemm")
