"""The rules by which the first release derived schedules on loading. Its clients' keys are made for just these."""

import math

import numpy as np

from hemm_torch.core import Matrix, distinct
from hemm_torch.kernels.bootstrap.fourier import Stage
from hemm_torch.kernels.matmul.blas.problem import Problem
from hemm_torch.kernels.matmul.task import Layer
from hemm_torch.kernels.transform import LinearTransform
from hemm_torch.layouts.conversion import in_inner_lanes
from hemm_torch.layouts.diagonals import Diagonals, PlacedMatrix
from hemm_torch.layouts.tiling import Tiling

_SLOTS_AT_ONCE = 2**20


def transform_schedule(
    matrix: PlacedMatrix, source: Tiling, target: Tiling, *, encrypted: bool = False, hoists_sums: bool = False
) -> LinearTransform:
    geometry = Diagonals(source, target)
    diagonals, span = geometry.occupied(matrix), geometry.span
    outputs, offsets, inputs = geometry.parts(diagonals)

    def cost(stride: int) -> int:
        babies, giants = (
            distinct(inputs * span + offsets % stride),
            distinct(outputs * span + offsets - offsets % stride),
        )
        return int(2 * np.count_nonzero(babies % span) + (7 if encrypted else 3) * np.count_nonzero(giants % span))

    stride = min((2**bit for bit in range(span.bit_length())), key=cost)
    radix = 4 if hoists_sums and source.slots <= 8192 else 2
    return LinearTransform(source, target, diagonals, stride, radix, _SLOTS_AT_ONCE // source.slots, encrypted)


def keeps_zeros(weights: Matrix, layer: Layer, *, in_lanes: bool) -> bool:
    """Tells whether the release took a layer for dense, and so multiplied by diagonals of zeros too."""
    places = in_inner_lanes(weights.shape[0], layer.groups, layer.source, layer.target) if in_lanes else None
    if layer.windows or (places is None and len(layer.groups) > 1):
        return False
    reads, source = (places.reads, places.source) if places else (layer.source.places[layer.groups[0]], layer.source)
    count = len(weights.values)
    dense = count >= 2**12 and weights.is_full and np.count_nonzero(weights.values) >= 0.99 * count
    return bool(dense and source.width > 1 and len(distinct(reads)) == len(reads))


def fourier_stages(period: int) -> tuple[Stage, ...]:
    bits = period.bit_length() - 1
    count = max(1, math.ceil((bits - 1) / 5))
    ends, found = [2 ** (bits * i // count) for i in range(count + 1)], []
    for i in range(count):
        radix, wraps = ends[i + 1] // ends[i], i == count - 1
        diagonals = radix if wraps else 2 * radix - 1
        found.append(Stage(ends[i], ends[i + 1], wraps, 1 << ((diagonals - 1).bit_length() + 1) // 2))
    return tuple(found)


def weight_scale(problem: Problem) -> float:
    """Returns the scale of a plain right factor in coefficients, which the primes of the spec leave room for."""
    return float(2 ** (math.ceil(8 * math.log2(0.5 * problem.left.norm / 0.6 / problem.deviation)) / 8))
