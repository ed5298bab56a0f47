import runpy

import pytest
import torch

from tests.deploy.cli.support import NETWORKS, Shell, save


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "networks.py").write_text(NETWORKS)
    save("x.npy", torch.rand(20, 6))
    return Shell(capsys)


@pytest.fixture
def networks(shell):
    return runpy.run_path("networks.py")
