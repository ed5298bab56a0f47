"""Measure hemm_torch on one workload. Arguments: WORKLOAD BATCH_SIZE DATA RESULT."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import models
from examples.mnist.inputs import bundled_inputs, full_test_set_inputs
from experiments.measurement import measure
from experiments.pipelines import Conversion


def workload(name: str, batch_size: int, data: Path) -> tuple[nn.Module, Tensor, Sequence[Tensor]]:
    """The network, its calibration inputs, and the batches to run."""
    calls = 16 if batch_size == 1 else 4
    if name == "linear":
        torch.manual_seed(0)
        return nn.Linear(768, 768), torch.rand(64, 768), torch.rand(calls, batch_size, 768).unbind()
    if name.endswith("-test-set"):
        digits, calibration = full_test_set_inputs(data)
        return models.load(name.removesuffix("-test-set")), calibration, digits.images.split(batch_size)
    digits, calibration = bundled_inputs(calls * batch_size)
    return models.load(name), calibration, digits.images.split(batch_size)


def main(name: str, batch_size: str, data: str, result: str) -> None:
    net, calibration, batches = workload(name, int(batch_size), Path(data))
    conversion = Conversion.of(net, batches[0], calibration=calibration, backend="native")
    measure(conversion.with_keys(), net, batches).save(Path(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
