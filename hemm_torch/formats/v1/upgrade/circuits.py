"""Upgrades a format-1 model under an additive scheme."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hemm_torch.core.decided import with_decisions
from hemm_torch.formats.arrays import FLOAT_VECTOR, INDICES, with_axes
from hemm_torch.formats.codec import AS_IT_IS, BOOL, COUNT, FINITE, POSITIVE, SIZE, TEXT, fields, many, optional
from hemm_torch.formats.document import Reader
from hemm_torch.formats.v1.constants import MATRIX
from hemm_torch.formats.v1.specs import INTERVAL
from hemm_torch.ir.cipher import ProgramBuilder
from hemm_torch.ir.weights import Sparse
from hemm_torch.kernels.arithmetic import WeightedSum, emit_bias
from hemm_torch.kernels.matmul.additive.cussen import Cussen
from hemm_torch.kernels.matmul.additive.schoolbook import Schoolbook
from hemm_torch.kernels.matmul.additive.strassen import Strassen
from hemm_torch.kernels.matmul.algorithm import MatrixProduct
from hemm_torch.layouts.tiling import Tiling

# A node has `weights` if it is a linear map, and `factors` if it is a sum.
_NODE = fields(
    names=many(TEXT, least=1),
    sources=many(COUNT, least=1),
    unit=POSITIVE,
    bias=FLOAT_VECTOR,
    weights=optional(MATRIX),
    groups=optional(with_axes(INDICES, 2)),
    factors=optional(many(FINITE)),
    circuit=AS_IT_IS,
)
_MODEL = fields(
    inputs=many(fields(features=SIZE, unit=POSITIVE, range=INTERVAL), least=1),
    nodes=many(_NODE),
    outputs=many(COUNT, least=1),
    rounds_plain_inputs=BOOL,
)
_ALGORITHMS: dict[str, Any] = {"cussen": Cussen, "additive-schoolbook": Schoolbook, "additive-strassen": Strassen}


def upgrade_circuits(data: Any, reader: Reader, common: Mapping[str, Any]) -> dict[str, Any]:
    """The circuits of the file are written again from its weights. They need no key, and their results are exact."""
    inputs, nodes, outputs, _ = _MODEL.read(data, reader).values()
    parameters, schedule = common["spec"].parameters, common["plan"].schedules[0]
    builder = ProgramBuilder(parameters)
    values = [builder.input(builder.slots(Tiling(1, 1, x["features"]), 0, x["unit"])) for x in inputs]
    for node, step in zip(nodes, schedule.steps, strict=True):
        builder.begin(node["names"][0])
        own, weights = builder.slots(Tiling(1, 1, len(node["bias"])), 0, node["unit"]), node["weights"]
        sources = [values[number] for number in node["sources"]]
        if weights is None:
            x = builder.emit(WeightedSum, sources, own, node["factors"])
        else:
            source = sources[0].type.tiling
            groups = np.arange(source.features)[None] if node["groups"] is None else node["groups"]
            kernel = _ALGORITHMS[step.algorithm](source, own.tiling, weights, schedule.lanes * len(groups))
            if isinstance(kernel, Strassen):
                with_decisions(kernel, levels=(node["circuit"]["inputs"] // weights.shape[1]).bit_length() - 1)
            x = builder.emit(MatrixProduct, sources, own, kernel, groups[None], Sparse(weights, "linear"))
        values.append(emit_bias(builder, x, node["bias"]))
    results = [values[number] for number in outputs]
    return {"programs": (builder.finish(results, [parameters.capacity * x.type.unit for x in results]),)}
