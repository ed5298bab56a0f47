"""Upgrades a format-1 model that is one product in coefficients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hemm_torch.backends.coefficients.backend import CoefficientParameters
from hemm_torch.backends.coefficients.formats import Format
from hemm_torch.backends.coefficients.keys import Kind
from hemm_torch.backends.coefficients.transposition import Transposer
from hemm_torch.core.decided import with_decisions
from hemm_torch.formats.arrays import FLOAT_VECTOR, FLOATS, with_axes
from hemm_torch.formats.codec import (
    AS_IT_IS,
    BOOL,
    COUNT,
    FINITE,
    POSITIVE,
    REAL,
    TEXT,
    Codec,
    fields,
    many,
    optional,
    record,
    row,
    whole,
)
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader
from hemm_torch.formats.v1.layouts import POWER_OF_TWO, WINDOW
from hemm_torch.formats.v1.parameters import FAMILY, RING_DEGREE
from hemm_torch.formats.v1.upgrade.schedules import weight_scale
from hemm_torch.formats.v1.variants import PRODUCT_SHAPE, SIDE
from hemm_torch.ir.cipher import Encoding, ProgramBuilder, Type, coefficient_type
from hemm_torch.ir.weights import Dense
from hemm_torch.kernels.arithmetic import ScaleUp, emit_bias
from hemm_torch.kernels.matmul.algorithm import MatrixProduct
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientKernel
from hemm_torch.kernels.matmul.blas.mlwe import Mlwe
from hemm_torch.kernels.matmul.blas.precomputed import Precomputed
from hemm_torch.kernels.matmul.blas.problem import Factor, Problem, Ring
from hemm_torch.kernels.matmul.blas.rgsw import ExternalProduct
from hemm_torch.kernels.matmul.blas.shared_a import SharedPart
from hemm_torch.kernels.matmul.blas.transpose import Transpose, WithWeights
from hemm_torch.kernels.matmul.blas.weights import SharedSecret
from hemm_torch.kernels.transform import Select
from hemm_torch.layouts.coefficients import CoefficientLayout, Stack
from hemm_torch.layouts.tiling import Tiling
from hemm_torch.layouts.window import Window

_FACTOR = record(Factor, side=SIDE, magnitude=POSITIVE, norm=POSITIVE)
_PROBLEM = fields(
    shape=PRODUCT_SHAPE, left=_FACTOR, right=_FACTOR, span=POSITIVE, deviation=POSITIVE, rlwe_only=BOOL, mirrored=BOOL
)
_HEAD = {
    "type": TEXT,
    "problem": _PROBLEM,
    "ring": record(Ring, degree=RING_DEGREE, limit=whole(1, 4096)),
    "limbs": whole(1, 16),
    "boost": whole(0, 200),
}
_WEIGHTS = {**_HEAD, "truncated": row(BOOL, BOOL)}
_ALGORITHMS: dict[str, tuple[Any, Codec]] = {
    "blas": (SharedSecret, fields(**_WEIGHTS)),
    "blas-shared-a": (SharedPart, fields(**_WEIGHTS, group=FAMILY)),
    "blas-mlwe": (Mlwe, fields(**_WEIGHTS, rank=POWER_OF_TWO)),
    "blas-precomputed": (Precomputed, fields(**_WEIGHTS)),
    "blas-transpose": (Transpose, fields(**_HEAD, result_limbs=whole(1, 16), three_keys=BOOL)),
    "blas-transpose-weights": (WithWeights, fields(**_WEIGHTS, three_keys=BOOL)),
    "blas-rgsw": (ExternalProduct, fields(**_HEAD, three_keys=BOOL)),
}
_PRODUCT = fields(
    names=many(TEXT, least=1),
    sources=many(fields(position=COUNT, window=WINDOW), least=1, most=2),
    weights=optional(with_axes(FLOATS, 2)),
    result=WINDOW,
    factor=FINITE,
    bias=FLOAT_VECTOR,
)
_MODEL = fields(product=_PRODUCT, algorithm=AS_IT_IS, bound=POSITIVE, device=optional(TEXT), cache_bytes=REAL)


def upgrade_product(data: Any, reader: Reader, common: Mapping[str, Any]) -> dict[str, Any]:
    product, algorithm, bound, device, cache_bytes = _MODEL.read(data, reader).values()
    spec, sources = common["spec"], product["sources"]
    require(isinstance(spec.parameters, CoefficientParameters), "its spec is not for one product")
    require(len(sources) + (product["weights"] is not None) == 2, "its product has not two factors")
    builder, layouts = ProgramBuilder(spec.parameters), list(spec.packings[0].layouts.values())
    inputs = [builder.input(coefficient_type(*layout.stacks, level=1)) for layout in layouts]
    for _ in common["plain_ranges"]:
        features = next(x["window"].features for x in sources if x["position"] == len(inputs))
        inputs.append(
            builder.input(Type(spec.parameters.ring_degree, Encoding.CLEAR, Tiling(1, 1, features), 0, 1.0, 1.0))
        )
    builder.begin(product["names"][0])
    operands, formats = [], []
    for number, source in enumerate(sources):
        x, earlier = inputs[source["position"]], sum(x["position"] == source["position"] for x in sources[:number])
        if isinstance(x.type.layout, CoefficientLayout):
            stack = x.type.layout.stacks[earlier]
            formats.append(stack.format)
            x = builder.emit(Select, [x], coefficient_type(stack, level=1), earlier)
        operands.append(x)
    kernel = _kernel(algorithm, reader, product["result"], formats, spec.parameters)
    order = -1 if kernel.problem.mirrored else 1
    factors = [source["window"].index() for source in sources[::order]]
    factors += [] if product["weights"] is None else [Dense(torch.from_numpy(product["weights"]).T)]
    own = coefficient_type(Stack(product["result"], kernel.formats.result))
    x = builder.emit(MatrixProduct, operands[::order], own, kernel, *factors)
    x = builder.emit(ScaleUp, [x], replace(own, unit=product["factor"]), 1)
    x = emit_bias(builder, x, np.broadcast_to(product["bias"] / product["factor"], own.layout.features))
    count = len(common["interface"].outputs)
    return {
        "programs": (builder.finish([x] * count, [bound] * count),),
        "cache_bytes": cache_bytes,
        "gemm_device": device,
    }


def _kernel(
    data: Any, reader: Reader, result: Window, formats: Sequence[Format], parameters: CoefficientParameters
) -> CoefficientKernel:
    """The file names no primes or scales, so they are taken from the formats and the keys of its spec."""
    kind, codec = _ALGORITHMS[data["type"]]
    parts = codec.read(data, reader)
    del parts["type"]
    problem = Problem(result=result, **parts.pop("problem"))
    scales = formats[0].scale, formats[1].scale if problem.both_encrypted else weight_scale(problem)
    kernel: CoefficientKernel = with_decisions(kind(problem, **parts), scales=scales, basis=formats[0].basis)
    bases = {key.kind: key.basis for key in parameters.keys}
    extended = bases.get(Kind.AUTOMORPHISMS) or bases.get(Kind.IDENTITY)
    if kind is ExternalProduct:
        with_decisions(kernel, raised=extended.without_last if extended else formats[1].basis)
    elif extended:
        with_decisions(kernel, transposer=Transposer(extended, bases.get(Kind.GENERATORS)))
    return kernel
