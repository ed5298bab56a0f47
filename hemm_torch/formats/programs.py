"""The schema of a program on slots."""

from typing import Any, NoReturn

import numpy as np
import torch

from hemm_torch.approx.series import Series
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
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Matrix, check_entries
from hemm_torch.formats.arrays import FLOAT_VECTOR, INDEX_VECTOR, INDICES, with_axes, within
from hemm_torch.formats.codec import BOOL, COUNT, FINITE, SIZE, TEXT, fields, many, one_of, optional, record, row
from hemm_torch.formats.container import require
from hemm_torch.formats.parameters import LEVEL
from hemm_torch.kernels.polynomial import ScaledSeries


def _matrix_parts(matrix: Matrix) -> dict[str, Any]:
    """A dense one needs no indices."""
    cells = None if matrix.is_full else (matrix.rows, matrix.columns)
    return {"shape": matrix.shape, "values": matrix.values, "cells": cells}


def _matrix(parts: dict[str, Any]) -> Matrix:
    (height, width), values, cells = parts.values()
    check_entries(max(height, width))
    if cells is None:
        require(len(values) == height * width, "a matrix does not fill its shape")
        return Matrix.from_dense(values.reshape(height, width))
    rows, columns = cells
    require(len(rows) == len(columns) == len(values), "a matrix has not a cell for each value")
    require(within(rows, height) and within(columns, width) and (np.diff(rows) >= 0).all(), "a cell is out of place")
    return Matrix((height, width), rows, columns, values)


def unsaved_function(_: torch.Tensor) -> NoReturn:
    raise HemmError(
        "A loaded model has only its polynomials, not the functions that they stand for. Use the model that "
        "hemm.convert returned."
    )


def check_map(weights: Matrix, groups: Any, inputs: int, outputs: int) -> None:
    shape = (1, inputs) if groups is None else groups.shape
    require((shape[0] * weights.shape[0], shape[1]) == (outputs, weights.shape[1]), "weights do not suit their layer")
    require(groups is None or within(groups, inputs), "a layer reads a feature that is not there")


def _check_operation(operation: Operation, sources: list[int]) -> None:
    features = operation.features
    if isinstance(operation, LinearOperation | SumOperation):
        require(len(operation.bias) == features, "a bias does not suit its layer")
    if isinstance(operation, LinearOperation):
        require(len(sources) == 1, "a layer has not one source")
        check_map(operation.weights, operation.groups, sources[0], features)
    elif isinstance(operation, MatMulOperation):
        (count, n, m), right = operation.left.shape, operation.right
        require(len(sources) == 2 and right.shape[:2] == (count, m), "the factors of a product do not match")
        inside = within(operation.left, sources[0]) and within(right, sources[1])
        require(inside and features == count * n * right.shape[2], "a product does not suit its sources")
    elif isinstance(operation, SumOperation | ProductOperation | SeriesOperation):
        terms = 1 if isinstance(operation, SeriesOperation) else len(operation.factors)
        wanted = [features] * terms * (1 + isinstance(operation, ProductOperation))
        require(sources == wanted, "an operation does not suit its sources")
    elif isinstance(operation, BootstrapOperation):
        require(sources == [features] and operation.bound > 0, "a bootstrap does not suit its source")


def _check_program(program: Program) -> None:
    features, first = program.features, len(program.input_features)
    require(len(program.units) == len(features) and all(program.units), "a value has no unit")
    require(max(program.outputs) < len(features), "an output is no value")
    require(all(value < first for value in program.clear_inputs), "a clear input is no input")
    for value, operation in enumerate(program.operations, first):
        require(max(operation.sources) < value, "an operation reads a later value")
        require(len(operation.entries) in (0, len(operation.sources)), "an operation has not a depth for each source")
        _check_operation(operation, [features[source] for source in operation.sources])


MATRIX = fields(shape=row(SIZE, SIZE), values=FLOAT_VECTOR, cells=optional(row(INDEX_VECTOR, INDEX_VECTOR))).through(
    _matrix_parts, _matrix
)
GROUPS = with_axes(INDICES, 2)
NAMES = many(TEXT, least=1)

_SERIES = record(Series, coefficients=FLOAT_VECTOR, low=FINITE, high=FINITE).checked(
    lambda series: require(series.degree > 0 and series.low < series.high, "it is not a polynomial on an interval")
)
_SCALED_SERIES = record(ScaledSeries, series=_SERIES, input_unit=FINITE, output_unit=FINITE)
_STACK = with_axes(INDICES, 3)
_HEAD = {
    "names": NAMES,
    "sources": many(COUNT, least=1),
    "features": SIZE,
    "depth": LEVEL,
    "entries": many(LEVEL).or_else(()),
}

_OPERATION = one_of(
    {
        "linear": record(
            LinearOperation, **_HEAD, bias=FLOAT_VECTOR, weights=MATRIX, groups=optional(GROUPS), noise_gain=FINITE
        ),
        "matmul": record(MatMulOperation, **_HEAD, left=_STACK, right=_STACK, factor=FINITE, noise_gain=FINITE),
        "sum": record(SumOperation, **_HEAD, bias=FLOAT_VECTOR, factors=many(FINITE)),
        "product": record(ProductOperation, **_HEAD, factors=many(FINITE)),
        "series": record(SeriesOperation, {"function": unsaved_function}, **_HEAD, series=_SCALED_SERIES, exact=BOOL),
        "bootstrap": record(BootstrapOperation, **_HEAD, bound=FINITE),
    }
)
PROGRAM = record(
    Program,
    input_features=many(SIZE, least=1),
    clear_inputs=many(COUNT).through(sorted, frozenset),
    operations=many(_OPERATION),
    outputs=many(COUNT, least=1),
    units=many(FINITE),
).checked(_check_program)
