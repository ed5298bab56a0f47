"""A printed plan fits a screen, and its details show every step."""

import pytest
import torch
from torch import nn

import hemm_torch as hemm


def blocks(count):
    return [nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(count)]


@pytest.mark.parametrize(
    ("net", "first_line"),
    [
        (nn.Sequential(*blocks(2)), "0.0 "),
        (nn.Sequential(*blocks(10)), "0 "),
        (nn.Sequential(*blocks(20)), "0 … 1 "),
    ],
)
def test_steps_are_grouped_by_module(net, first_line):
    plan = hemm.convert(net, torch.randn(1, 2), calibration=torch.randn(99, 2), security=None, tolerance=0.1).plan
    lines = str(plan).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 120
    assert lines[2].startswith(first_line)
    table = lines[2 : next(number for number, line in enumerate(lines) if line.startswith("Predicted"))]
    assert sum(int(line[lines[1].index("steps") :].split()[0]) for line in table) == len(plan.steps)
    assert all(f"\n{step.label} " in plan.details() for step in plan.steps)
