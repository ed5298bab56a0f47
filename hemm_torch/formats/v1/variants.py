"""The schema of a kernel that is written on grids: its algorithm, with the variant that the planner chose."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from hemm_torch.core import HemmError
from hemm_torch.formats.codec import (
    BOOL,
    COUNT,
    SIZE,
    TEXT,
    Codec,
    fields,
    many,
    named,
    one_of,
    record,
    row,
    whole,
)
from hemm_torch.formats.document import Reader, Writer
from hemm_torch.formats.v1.layouts import POWER_OF_TWO
from hemm_torch.kernels.matmul.grids import GridKernel, Product, ProductAlgorithm
from hemm_torch.kernels.matmul.operands import Shape, Side
from hemm_torch.kernels.matmul.registry import registered
from hemm_torch.kernels.matmul.slots import (
    attention,
    bicyclic,
    bicyclic_log,
    bicyclic_segmented,
    bicyclic_strassen,
    e2dm,
    replicate,
    smmhe,
)
from hemm_torch.kernels.matmul.task import Task

SIDE = named(
    {
        "encrypted": Side.ENCRYPTED,
        "weights": Side.WEIGHTS,
        "encrypted-weights": Side.ENCRYPTED_WEIGHTS,
        "input": Side.INPUT,
    }
)
PRODUCT_SHAPE = row(SIZE, SIZE, SIZE, build=Shape)
_ARRIVING = many(row(SIZE, SIZE)).through(sorted, frozenset)
_PROBLEM = record(
    Product, shape=PRODUCT_SHAPE, width=SIZE, left=SIDE, right=SIDE, room=COUNT, arriving=_ARRIVING, members=SIZE
)

_BLOCKED = {"problem": _PROBLEM, "block": PRODUCT_SHAPE}
_SHIFTING = {**_BLOCKED, "stride": SIZE, "giant_steps": BOOL}
ATTENTION = {"problem": _PROBLEM, "length": SIZE, "features": SIZE}
_VARIANTS = {
    "attention-scores": record(attention.Scores, **ATTENTION),
    "attention-context": record(attention.Context, **ATTENTION),
    "bicyclic": record(bicyclic.Bicyclic, **_SHIFTING),
    "bicyclic-log": record(bicyclic_log.BicyclicLog, **_BLOCKED),
    "bicyclic-segmented": record(bicyclic_segmented.BicyclicSegmented, problem=_PROBLEM, padded=PRODUCT_SHAPE),
    "bicyclic-strassen": record(bicyclic_strassen.BicyclicStrassen, **_SHIFTING, halvings=whole(0, 16)),
    "e2dm": record(e2dm.E2dm, **_BLOCKED),
    "replicate": record(replicate.Replicate, problem=_PROBLEM, period=SIZE, group=SIZE),
    "smmhe": record(smmhe.Smmhe, **_SHIFTING, height=SIZE),
    "smmhe-masked": record(smmhe.Masked, **_SHIFTING, height=SIZE),
}
# A user's algorithm is found again in the registry, as the variant of its problem with these settings.
_REGISTERED = fields(registered=TEXT, problem=_PROBLEM, settings=TEXT)


def _settings(algorithm: ProductAlgorithm) -> str:
    values = [(x.name, getattr(algorithm, x.name)) for x in dataclasses.fields(algorithm) if x.name != "problem"]
    return f"{type(algorithm).__name__}{values}"


def _variant(name: str, problem: Product, settings: str) -> ProductAlgorithm:
    kind = registered(ProductAlgorithm).get(name)
    if kind is None:
        raise HemmError(f"The model uses the algorithm {name[:60]!r}. Import the code that registers it first.")
    found: list[ProductAlgorithm] = [variant for variant in kind.variants(problem) if _settings(variant) == settings]
    if len(found) != 1:
        raise HemmError(
            f"The algorithm {name!r} has {len(found)} variants like the one that the model uses. Make its variants "
            "differ in dataclass fields, and convert the model again."
        )
    return found[0]


_TASK = record(
    Task,
    {"layer": None, "coefficients": None},
    batch=SIZE,
    shape=PRODUCT_SHAPE,
    slots=POWER_OF_TWO,
    lanes=POWER_OF_TWO,
    sides=row(SIDE, SIDE),
    arriving=_ARRIVING,
)


def grid_kernel(later_variants: Mapping[str, Codec]) -> Codec:
    """Returns the codec of a kernel with one of format 1's variants, one of a later format's, or a user's."""
    variants = _VARIANTS | dict(later_variants)
    built_in = one_of(variants)

    def write(algorithm: ProductAlgorithm, writer: Writer) -> Any:
        if any(type(algorithm) is codec.kind for codec in variants.values()):
            return built_in.write(algorithm, writer)
        parts: dict[str, Any] = {
            "registered": algorithm.name,
            "problem": algorithm.problem,
            "settings": _settings(algorithm),
        }
        _variant(*parts.values())
        return _REGISTERED.write(parts, writer)

    def read(data: Any, reader: Reader) -> Any:
        if type(data) is dict and "registered" in data:
            return _variant(*_REGISTERED.read(data, reader).values())
        return built_in.read(data, reader)

    return record(GridKernel, name=TEXT, task=_TASK, algorithm=Codec(write, read), sharing=SIZE, transposed=BOOL)


GRID_KERNEL = grid_kernel({})
