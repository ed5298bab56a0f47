"""The schema of the kernels of matrix products, with all that the planner chose for them."""

from typing import Any

import numpy as np

from hemm_torch.backends.coefficients.transposition import Transposer
from hemm_torch.core import HemmError
from hemm_torch.formats.arrays import INDEX_VECTOR
from hemm_torch.formats.codec import (
    BOOL,
    COUNT,
    POSITIVE,
    SIZE,
    fields,
    many,
    one_of,
    optional,
    record,
    row,
    shared,
    whole,
)
from hemm_torch.formats.container import require
from hemm_torch.formats.v1.layouts import FORMAT, POWER_OF_TWO, TILING, WINDOW
from hemm_torch.formats.v1.parameters import BASIS, FAMILY, RING_DEGREE
from hemm_torch.formats.v1.variants import ATTENTION, PRODUCT_SHAPE, SIDE, grid_kernel
from hemm_torch.formats.v2.weights import LISTED
from hemm_torch.kernels.cost import USUAL_BANDWIDTH
from hemm_torch.kernels.matmul.additive.cussen import Cussen
from hemm_torch.kernels.matmul.additive.schoolbook import Schoolbook
from hemm_torch.kernels.matmul.additive.strassen import Strassen
from hemm_torch.kernels.matmul.blas.algorithm import Formats
from hemm_torch.kernels.matmul.blas.mlwe import Mlwe
from hemm_torch.kernels.matmul.blas.packed_rows import PackedProduct
from hemm_torch.kernels.matmul.blas.precomputed import Precomputed
from hemm_torch.kernels.matmul.blas.problem import Factor, Problem, Ring
from hemm_torch.kernels.matmul.blas.residues import Blas
from hemm_torch.kernels.matmul.blas.rgsw import ExternalProduct, StructuredProduct
from hemm_torch.kernels.matmul.blas.shared_a import SharedPart
from hemm_torch.kernels.matmul.blas.transpose import Transpose, WithWeights
from hemm_torch.kernels.matmul.blas.weights import SharedSecret
from hemm_torch.kernels.matmul.grids import GridKernel
from hemm_torch.kernels.matmul.slots.attention.skewed import SkewedContext, SkewedScores
from hemm_torch.kernels.matmul.slots.diagonal import Diagonal
from hemm_torch.kernels.matmul.slots.diagonal_block import DiagonalBlock
from hemm_torch.kernels.transform import LinearTransform
from hemm_torch.layouts.diagonals import Diagonals

SHARED_TILING = shared(TILING)


def _check_transform(transform: LinearTransform) -> None:
    source, target, diagonals = transform.source, transform.target, transform.diagonals
    tiles = Diagonals(source, target).parts(diagonals)[0]
    require((source.slots, source.lanes) == (target.slots, target.lanes), "its tilings do not suit each other")
    require((np.diff(diagonals) > 0).all(), "its diagonals are out of order")
    if transform.paired:
        pairs = transform.can_pair and np.array_equal(Diagonals(source, target).lower_halves(diagonals), diagonals)
        require(pairs and not transform.encrypted, "its diagonals cannot be paired")
    if transform.double_hoisted:
        require(transform.can_hoist_twice and transform.stride >= diagonals[1], "it cannot be double-hoisted")
    require(np.array_equal(np.unique(tiles), range(target.tiles)), "a ciphertext of its result has no diagonal")


TRANSFORM = record(
    LinearTransform,
    source=SHARED_TILING,
    target=SHARED_TILING,
    diagonals=INDEX_VECTOR,
    stride=POWER_OF_TWO,
    fold_radix=POWER_OF_TWO.checked(lambda radix: require(radix > 1, "it is 1")),
    at_once=SIZE,
    encrypted=BOOL.or_else(False),
    subring=BOOL.or_else(False),
    paired=BOOL.or_else(False),
    double_hoisted=BOOL.or_else(False),
).checked(_check_transform)


def _as_saved(parts: dict[str, Any]) -> Any:
    # The steps follow from the variant's code. Were that to change, no keys or encrypted weights would suit it.
    if sorted(parts["variant"].work.steps) != parts["rotations"]:
        raise HemmError("Its algorithms now rotate otherwise than when it was saved. Convert the model again.")
    return parts["variant"]


_SKEWED = {
    name: record(kind, **ATTENTION).checked(lambda x: require(x.applies, "its attention cannot be skewed"))
    for name, kind in (("attention-skewed-scores", SkewedScores), ("attention-skewed-context", SkewedContext))
}
_DIAGONAL_BLOCK = record(DiagonalBlock, problem=ATTENTION["problem"], height=POWER_OF_TWO, stride=POWER_OF_TWO).checked(
    lambda x: require(x.height <= x.problem.width and x.stride <= x.span, "its blocks do not fit a ciphertext")
)
_GRID = fields(variant=grid_kernel(_SKEWED | {"diagonal-block": _DIAGONAL_BLOCK}), rotations=many(COUNT, list)).through(
    lambda kernel: {"variant": kernel, "rotations": sorted(kernel.work.steps)}, _as_saved
)
_LAYER = {"source": SHARED_TILING, "target": SHARED_TILING}
_CIRCUIT = {**_LAYER, "weights": LISTED, "vectors": SIZE}
_FACTOR = record(Factor, side=SIDE, magnitude=POSITIVE, norm=POSITIVE)
_PROBLEM = record(
    Problem,
    shape=PRODUCT_SHAPE,
    result=WINDOW,
    left=_FACTOR,
    right=_FACTOR,
    span=POSITIVE,
    deviation=POSITIVE,
    rlwe_only=BOOL,
    mirrored=BOOL,
    bandwidth=POSITIVE.or_else(USUAL_BANDWIDTH),
)
_RING = record(Ring, degree=RING_DEGREE, limit=whole(1, 4096))
_HEAD = {
    "problem": _PROBLEM,
    "ring": _RING,
    "limbs": whole(1, 16),
    "boost": whole(0, 200),
    "scales": row(POSITIVE, POSITIVE),
    "basis": BASIS,
}
_WEIGHTS = {**_HEAD, "truncated": row(BOOL, BOOL)}
TRANSPOSER = record(Transposer, extended=BASIS, master=optional(BASIS))
_TRANSPOSING = {"three_keys": BOOL, "transposer": TRANSPOSER}
_FORMATS = row(FORMAT, optional(FORMAT), FORMAT, build=Formats)
KERNEL = one_of(
    {
        "diagonal": record(Diagonal, **_LAYER, windows=optional(POWER_OF_TWO), transform=TRANSFORM),
        "blas-slots": record(Blas, **_LAYER, windows=optional(POWER_OF_TWO), products=COUNT),
        "grid": _GRID._replace(kind=GridKernel),
        "cussen": record(Cussen, **_CIRCUIT),
        "additive-schoolbook": record(Schoolbook, **_CIRCUIT),
        "additive-strassen": record(Strassen, **_CIRCUIT, levels=whole(0, 16)),
        "blas": record(SharedSecret, **_WEIGHTS),
        "blas-shared-a": record(SharedPart, **_WEIGHTS, group=FAMILY),
        "blas-mlwe": record(Mlwe, **_WEIGHTS, rank=POWER_OF_TWO),
        "blas-precomputed": record(Precomputed, **_WEIGHTS, rank=POWER_OF_TWO.or_else(1)),
        "blas-transpose": record(Transpose, **_HEAD, **_TRANSPOSING, result_limbs=whole(1, 16)),
        "blas-transpose-weights": record(WithWeights, **_WEIGHTS, **_TRANSPOSING),
        "packed-rows": record(PackedProduct, **_HEAD, digits=whole(1, 8), formats=_FORMATS),
        "blas-rgsw": record(ExternalProduct, **_HEAD, three_keys=BOOL, raised=BASIS, formats=_FORMATS),
        "blas-rgsw-structured": record(
            StructuredProduct, **_HEAD, left_ring=_RING, digits=whole(1, 8), raised=BASIS, formats=_FORMATS
        ),
    }
)
