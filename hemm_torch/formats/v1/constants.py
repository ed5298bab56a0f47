"""The schema of a model's constants: matrices, series, and weights that are encrypted."""

from typing import Any

import numpy as np

from hemm_torch.approx.series import Series
from hemm_torch.backends.constants import EncryptedWeights
from hemm_torch.core import Matrix, Parameters, within
from hemm_torch.core.sparse import check_entries
from hemm_torch.formats.arrays import FLOAT_VECTOR, INDEX_VECTOR
from hemm_torch.formats.codec import AS_IT_IS, FINITE, SIZE, fields, many, optional, record, row
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader, Writer
from hemm_torch.formats.v1.ciphertexts import read_ciphertexts, write_ciphertexts
from hemm_torch.formats.v1.keys import read_keys, write_keys
from hemm_torch.formats.v1.parameters import LEVEL
from hemm_torch.formats.v1.structures import SCALARS
from hemm_torch.kernels.polynomial import ScaledSeries

_ENCRYPTED = fields(keys=AS_IT_IS, entries=many(row(SCALARS, LEVEL, SIZE)))


def _matrix_parts(matrix: Matrix) -> dict[str, Any]:
    """A dense matrix needs no indices."""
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


MATRIX = fields(shape=row(SIZE, SIZE), values=FLOAT_VECTOR, cells=optional(row(INDEX_VECTOR, INDEX_VECTOR))).through(
    _matrix_parts, _matrix
)

_SERIES = record(Series, coefficients=FLOAT_VECTOR, low=FINITE, high=FINITE).checked(
    lambda series: require(series.degree > 0 and series.low < series.high, "it is not a polynomial on an interval")
)

SCALED_SERIES = record(ScaledSeries, series=_SERIES, input_unit=FINITE, output_unit=FINITE)


def write_encrypted_weights(weights: EncryptedWeights, writer: Writer) -> Any:
    keys = write_keys(weights.evaluator, writer)
    for x in weights.entries.values():
        write_ciphertexts(x, weights.evaluator, writer)
    entries = [(name, x.level, len(x.items)) for name, x in weights.entries.items()]
    return _ENCRYPTED.write({"keys": keys, "entries": entries}, writer)


def read_encrypted_weights(data: Any, reader: Reader, parameters: Parameters) -> EncryptedWeights:
    keys, described = _ENCRYPTED.read(data, reader).values()
    evaluator = read_keys(keys, reader, parameters)
    entries = {name: read_ciphertexts(count, level, evaluator, reader) for name, level, count in described}
    return EncryptedWeights(evaluator, sealed=True, entries=entries)
