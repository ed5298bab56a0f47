"""Runs a program on real numbers, without noise: with its polynomials, or with the functions that they stand for."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from hemm_torch.compiler.graph import stacked_product
from hemm_torch.compiler.program import (
    BootstrapOperation,
    LinearOperation,
    MatMulOperation,
    Operation,
    ProductOperation,
    Program,
    SeriesOperation,
    SumOperation,
)
from hemm_torch.core.sparse import Floats


def values_of(program: Program, inputs: Sequence[Floats], *, exact: bool) -> Iterator[Floats]:
    """The rows of each input, and then of each operation."""
    stored = [rows / unit for rows, unit in zip(inputs, program.units, strict=False)]
    with np.errstate(all="ignore"):
        for operation in program.operations:
            stored.append(_result(operation, [stored[source] for source in operation.sources], exact))
    return (rows * unit for rows, unit in zip(stored, program.units, strict=True))


def _result(operation: Operation, values: list[Floats], exact: bool) -> Floats:
    match operation:
        case BootstrapOperation():
            return values[0]
        case LinearOperation():
            return operation.weights.apply(values[0], operation.groups) + operation.bias
        case MatMulOperation():
            return operation.factor * stacked_product(values[0][:, operation.left], values[1][:, operation.right])
        case SumOperation():
            return sum((factor * x for factor, x in zip(operation.factors, values, strict=True)), operation.bias[None])
        case ProductOperation():
            terms = zip(operation.factors, values[::2], values[1::2], strict=True)
            return sum((factor * x * y for factor, x, y in terms), np.zeros(1))
    assert isinstance(operation, SeriesOperation)
    scaled = operation.series
    function = operation.function if exact else scaled.series
    return (function(torch.from_numpy(values[0] * scaled.input_unit)) / scaled.output_unit).numpy()
