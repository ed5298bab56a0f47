"""What the tests of the command line share. They work in the current folder."""

import json
import shlex
from pathlib import Path

import numpy as np

from hemm_torch.deploy.cli import main

NETWORKS = """
import torch
from torch import nn

print("a line that must stay out of the report")
torch.manual_seed(1)

class Net(nn.Sequential):
    def __init__(self, hidden=8):
        super().__init__(nn.Linear(6, hidden), nn.Dropout(), nn.Tanh(), nn.Linear(hidden, 3))

def build():
    return Net()

def whole(x):
    return x @ torch.arange(-9, 9).reshape(6, 3)

def pooled(tokens, mask):
    return {"sum": (tokens * mask.unsqueeze(-1)).sum(1), "parts": (tokens[:, 0], tokens[:, 1])}

def unsupported(x):
    return x.sort().values + x.cumprod(1)

linear = nn.Linear(6, 3)
"""
OUTPUTS = "-o model.hemm --spec spec.hemm"


class Shell:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, line):
        """The exit status, and what it printed on each stream."""
        self._capsys.readouterr()
        status = main(shlex.split(line))
        return status, *self._capsys.readouterr()

    def report(self, line):
        status, output, errors = self(f"{line} --json")
        assert status == 0, errors
        return json.loads(output)

    def error(self, line, status=1):
        found, output, errors = self(line)
        (message,) = (text for text in errors.splitlines() if "stay out of the report" not in text)
        assert (found, output) == (status, "")
        assert message.startswith("error: ")
        assert "Add --traceback" not in message or "cannot be loaded" in message
        return message

    def prepare(self, network="networks.py:linear", options="--example x.npy"):
        """A model and its keys, on the small test ring."""
        self.report(f"convert {network} {options} {OUTPUTS} --security none")
        self.report("keygen spec.hemm --secret secret.hemm --keys keys.hemm --insecure")

    def infer(self, inputs="x.npy", model="model.hemm", under="--secret secret.hemm", output="y.npy"):
        self.report(f"encrypt {inputs} {under} -o x.hemm")
        self.report(f"run {model} x.hemm --keys keys.hemm -o y.hemm")
        self.report(f"decrypt y.hemm --secret secret.hemm -o {output}")
        return Path(output)


def save(name, tensor):
    np.save(name, tensor.numpy())
    return tensor
