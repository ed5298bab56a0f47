"""Upgrades a format-1 model that runs on slots."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hemm_torch.backends.registry import backend_type
from hemm_torch.core import BootstrapParameters, HemmError
from hemm_torch.core.decided import with_decisions
from hemm_torch.formats.arrays import FLOAT_VECTOR, INDEX_VECTOR, INDICES, with_axes
from hemm_torch.formats.codec import (
    AS_IT_IS,
    BOOL,
    COUNT,
    FINITE,
    POSITIVE,
    REAL,
    SIZE,
    TEXT,
    fields,
    many,
    mapping,
    optional,
    record,
    row,
)
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader
from hemm_torch.formats.v1.constants import MATRIX, SCALED_SERIES
from hemm_torch.formats.v1.layouts import POWER_OF_TWO, TILING
from hemm_torch.formats.v1.parameters import LEVEL
from hemm_torch.formats.v1.upgrade.schedules import fourier_stages, keeps_zeros, transform_schedule
from hemm_torch.formats.v1.variants import GRID_KERNEL
from hemm_torch.ir.cipher import Encoding, Program, ProgramBuilder, Type, Value
from hemm_torch.ir.graph import maps_features
from hemm_torch.ir.weights import Dense, Sparse
from hemm_torch.kernels.arithmetic import SumOfProducts, WeightedSum, emit_bias, emit_lowered
from hemm_torch.kernels.bootstrap.method import Bootstrapper
from hemm_torch.kernels.bootstrap.native import NativeBootstrapper
from hemm_torch.kernels.bootstrap.openfhe import OpenFheBootstrapper
from hemm_torch.kernels.matmul.algorithm import MatrixProduct
from hemm_torch.kernels.matmul.blas.residues import Blas
from hemm_torch.kernels.matmul.call import Entry, KernelCall
from hemm_torch.kernels.matmul.layer import placed_weights
from hemm_torch.kernels.matmul.operands import Side
from hemm_torch.kernels.matmul.slots.diagonal import Diagonal
from hemm_torch.kernels.matmul.task import Layer, Task
from hemm_torch.kernels.polynomial import EvaluateSeries
from hemm_torch.kernels.transform import Repack
from hemm_torch.layouts.conversion import conversion_matrix
from hemm_torch.layouts.patches import patch_places
from hemm_torch.layouts.tiling import power_of_two_above
from hemm_torch.model.spec import Spec

_HEAD = {
    "type": TEXT,
    "names": many(TEXT, least=1),
    "sources": many(COUNT, least=1),
    "features": SIZE,
    "depth": LEVEL,
    "entries": many(LEVEL).or_else(()),
}
_STACK = with_axes(INDICES, 3)
_OPERATIONS = {
    "linear": fields(
        **_HEAD, bias=FLOAT_VECTOR, weights=MATRIX, groups=optional(with_axes(INDICES, 2)), noise_gain=FINITE
    ),
    "matmul": fields(**_HEAD, left=_STACK, right=_STACK, factor=FINITE, noise_gain=FINITE),
    "sum": fields(**_HEAD, bias=FLOAT_VECTOR, factors=many(FINITE)),
    "product": fields(**_HEAD, factors=many(FINITE)),
    "series": fields(**_HEAD, series=SCALED_SERIES, exact=BOOL),
    "bootstrap": fields(**_HEAD, bound=POSITIVE),
}
_PROGRAM = fields(
    input_features=many(SIZE, least=1),
    clear_inputs=many(COUNT),
    operations=many(AS_IT_IS._replace(read=lambda data, reader: _OPERATIONS[data["type"]].read(data, reader))),
    outputs=many(COUNT, least=1),
    units=many(FINITE),
)
_ENTRY = record(Entry, wanted=TILING, source=optional(TILING), first_tile=COUNT.or_else(0))
_LAYOUTS = fields(
    lanes=POWER_OF_TWO,
    tilings=many(TILING),
    products=mapping(COUNT, fields(kernel=GRID_KERNEL, entries=row(_ENTRY, _ENTRY), target=optional(TILING))),
    patches=mapping(COUNT, INDEX_VECTOR),
)
_PACKING = fields(
    blueprint=_LAYOUTS,
    program=_PROGRAM,
    maps=mapping(COUNT, TEXT),
    rotations=many(COUNT, list),
    bounds=many(REAL, list),
)
_MODEL = fields(
    packings=many(_PACKING, least=1), cache_bytes=REAL, encrypted_weights=BOOL.or_else(False), vault=optional(AS_IT_IS)
)


def upgrade_slots(data: Any, reader: Reader, common: Mapping[str, Any]) -> dict[str, Any]:
    packings, cache_bytes, encrypts_weights, encrypted = _MODEL.read(data, reader).values()
    programs = tuple(_Upgrade(packing, common["spec"], encrypts_weights).program() for packing in packings)
    return {"programs": programs, "cache_bytes": cache_bytes, "encrypted_weights": encrypted}


class _Upgrade:
    """Emits the cipher IR for one packing. Each operation of the file becomes one step."""

    def __init__(self, packing: Mapping[str, Any], spec: Spec, encrypts_weights: bool) -> None:
        self._packing, self._layouts, self._old = packing, packing["blueprint"], packing["program"]
        self._backend = backend_type(spec.backend, spec.parameters.scheme)(spec.parameters)
        self._builder = ProgramBuilder(spec.parameters, encrypts_weights=encrypts_weights)

    def program(self) -> Program:
        builder, old = self._builder, self._old
        top = max((operation["depth"] for operation in old["operations"]), default=0)
        values = [builder.input(self._type(number, top)) for number in range(len(old["input_features"]))]
        for position, operation in enumerate(old["operations"]):
            builder.begin(operation["names"][0])
            own, sources = self._type(len(values), top - operation["depth"]), [values[x] for x in operation["sources"]]
            values.append(self._emit(position, operation, sources, own))
            require(values[-1].type == own, "an operation does not give what the program expects")
        program = builder.finish([values[number] for number in old["outputs"]], self._packing["bounds"])
        program.verify()
        works = (x.work(self._backend, 1) for x in program.operations if isinstance(x, MatrixProduct | Repack))
        if sorted({step for work in works for step in work.steps}) != self._packing["rotations"]:
            raise HemmError("Its algorithms now rotate otherwise than when it was saved. Convert the model again.")
        return program

    def _type(self, number: int, level: int) -> Type:
        encoding = Encoding.CLEAR if number in self._old["clear_inputs"] else Encoding.SLOTS
        return self._builder.slots(self._layouts["tilings"][number], level, self._old["units"][number], encoding)

    def _emit(self, position: int, old: Mapping[str, Any], sources: list[Value], own: Type) -> Value:
        builder = self._builder
        match old["type"]:
            case "linear":
                return emit_bias(builder, self._layer(position, old, sources[0], own), old["bias"])
            case "matmul":
                factors = old["left"], old["right"]
                return self._call(position, 2).emit(builder, sources, factors, own.level, own.unit, old["factor"])
            case "sum":
                return emit_bias(builder, builder.emit(WeightedSum, sources, own, old["factors"]), old["bias"])
            case "product":
                return builder.emit(SumOfProducts, sources, own, old["factors"])
            case "series":
                x = emit_lowered(builder, sources[0], own.level + old["series"].depth)
                return builder.emit(EvaluateSeries, [x], own, old["series"], old["exact"])
        return self._bootstrapper.emit(builder, sources[0], old["bound"])

    def _layer(self, position: int, old: Mapping[str, Any], x: Value, own: Type) -> Value:
        listed, source, in_lanes = old["weights"], x.type.tiling, old["groups"] is not None
        groups = old["groups"] if in_lanes else np.arange(source.features)[None]
        layer = Layer(Sparse(listed, "linear"), groups, source, own.tiling)
        require(
            maps_features(layer.weights, groups, source.features, own.layout.features),
            "weights do not suit their layer",
        )
        if (places := self._layouts["patches"].get(position)) is not None:
            whole = listed.over_groups(groups, source.features)
            counts = (2**bit for bit in range(power_of_two_above(whole.shape[0]).bit_length()))
            found = [count for count in counts if np.array_equal(patch_places(whole, count), places)]
            layer = replace(layer, windows=found[0])
        encrypted = self._builder.encrypts_weights
        kept = encrypted or keeps_zeros(listed, layer, in_lanes=in_lanes)
        if listed.is_full and (kept or listed.values.all()):
            layer = replace(layer, weights=Dense(torch.from_numpy(listed.values.reshape(listed.shape))))
        if position in self._layouts["products"]:
            call = self._call(position, 1)
        elif self._packing["maps"][position] == Blas.name:
            call = KernelCall(Blas.kernels_for(Task.of_layer(layer))[0], (Entry(source),), own.tiling)
        else:
            placed = placed_weights(layer, keeps_zeros=kept, in_lanes=in_lanes)
            schedule = transform_schedule(*placed, encrypted=encrypted, hoists_sums=self._backend.traits.hoists_sums)
            call = KernelCall(Diagonal(source, own.tiling, layer.windows, schedule), (Entry(source),), own.tiling)
        return call.emit(self._builder, [x], (groups[None], layer.weights), own.level, own.unit)

    def _call(self, position: int, operands: int) -> KernelCall:
        kernel, both, target = self._layouts["products"][position].values()
        entries = tuple(x if side is Side.ENCRYPTED else None for x, side in zip(both, kernel.task.sides, strict=True))
        call = KernelCall(kernel, entries[:operands], kernel.result_tiling(), target)
        pairs = [(x.source, x.wanted) if x else (None, None) for x in call.entries] + [(call.result, target)]
        conversions = [a and b and transform_schedule(conversion_matrix(a, b), a, b) for a, b in pairs]
        return with_decisions(call, conversions=conversions)

    @cached_property
    def _bootstrapper(self) -> Bootstrapper:
        parameters = self._backend.parameters
        require(isinstance(parameters, BootstrapParameters), "its parameters do not suit its bootstraps")
        assert isinstance(parameters, BootstrapParameters)
        if parameters.method == "native":
            return NativeBootstrapper(parameters, fourier_stages(parameters.period))
        return OpenFheBootstrapper(parameters)
