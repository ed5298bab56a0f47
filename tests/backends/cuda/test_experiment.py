"""The command for a GPU, on works that are small enough for the host."""

import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch

import hemm_torch as hemm
from hemm_torch.core import BootstrapParameters


def test_it_measures_each_row_and_names_those_that_fail(host, monkeypatch, capsys):
    pytest.importorskip("transformers")
    from experiments import gpu
    from experiments.harness import bench, command
    from experiments.works import bootstraps

    tiny = {"vocab_size": 50, "n_layers": 0, "n_heads": 1, "dim": 8, "initializer_range": 0.3}
    monkeypatch.setattr(gpu, "UntrainedDistilbert", partial(gpu.UntrainedDistilbert, sizes=tuple(tiny.items())))
    monkeypatch.setattr(gpu, "Bootstrap", partial(gpu.Bootstrap, ring_degree=64))
    monkeypatch.setattr(hemm, "convert", lambda *x, convert=hemm.convert, **y: convert(*x, **y | {"security": None}))
    monkeypatch.setattr(hemm, "Client", partial(hemm.Client, insecure=True))
    monkeypatch.setattr(bootstraps, "MODULUS_LIMITS", {128: {64: 1747}})
    monkeypatch.setattr(BootstrapParameters, "security", 128)

    def run_here(name, function, python, threads, timeout):
        assert 0 < timeout < 600
        return function()

    monkeypatch.setattr(bench, "run_apart", run_here)
    monkeypatch.setattr(subprocess, "run", mock.Mock(side_effect=subprocess.TimeoutExpired("pytest", 1)))
    monkeypatch.setattr(command, "record", record := mock.Mock())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "the host")
    monkeypatch.setattr(sys, "argv", ["gpu", "--rows", "tests", "bootstrap", "distilbert"])
    host.launches.clear()
    with pytest.raises(SystemExit, match=r"could not measure tests$"):
        gpu.main()
    assert host.launches["transform_sums"] > 1
    assert list(record.call_args.args[2]) == ["bootstrap/native", "distilbert"]
    assert "`distilbert` on the host" in capsys.readouterr().out
