"""Runs a program on plain numbers, with or without its predicted noise."""

from collections.abc import Callable, Sequence

import numpy as np

from hemm_torch.core import Floats
from hemm_torch.core.noise import public_encryption
from hemm_torch.ir.cipher import Operation, Program
from hemm_torch.ir.stand_ins import Noise

_VALUES_AT_ONCE = 2**19


def emulate(
    program: Program, inputs: Sequence[Floats], noise: Noise | None = None, *, checks_ranges: bool = False
) -> list[Floats]:
    """Returns each output as `(rows, features)` real numbers, given the inputs in that form."""

    def compute(operation: Operation, values: Sequence[Floats]) -> Floats:
        if checks_ranges:
            operation.require_range(values)
        return operation.noisy(noise, values) if noise else operation.evaluate(values)

    size, runs = max(1, _VALUES_AT_ONCE // max(x.type.layout.features for x in program.values)), []
    for start in range(0, len(inputs[0]), size):
        values = evaluate(program, [rows[start : start + size] for rows in inputs], compute, noise)
        runs.append([values[x.number] * x.type.unit for x in program.outputs])
    return [np.concatenate(parts) for parts in zip(*runs, strict=True)]


def evaluate(
    program: Program,
    inputs: Sequence[Floats],
    compute: Callable[[Operation, Sequence[Floats]], Floats],
    noise: Noise | None = None,
    *,
    keeps_all: bool = False,
) -> dict[int, Floats]:
    """Applies `compute` to each operation. It returns the outputs by number and in their units, or all values."""
    parameters, values = program.parameters, {}
    for (number, own), rows in zip(program.inputs, inputs, strict=True):
        values[number] = rows / own.unit if parameters.scheme == "ckks" else np.rint(rows / own.unit)
        # A product in coefficients counts the noise of its inputs itself.
        if noise and parameters.special:
            values[number] = noise.added(values[number], public_encryption(parameters, noise.traits) / own.scale)
    with np.errstate(all="ignore"):
        for operation, unneeded in zip(program.operations, program.last_reads, strict=True):
            values[operation.result.number] = compute(operation, [values[x.number] for x in operation.sources])
            for number in () if keeps_all else unneeded:
                del values[number]
    return values
