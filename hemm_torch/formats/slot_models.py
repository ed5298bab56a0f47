"""The schema of a model that runs on slots, with its encrypted weights if it has any."""

from dataclasses import replace
from typing import Any

from hemm_torch.backends.cache import PlaintextCache
from hemm_torch.backends.constants import Vault
from hemm_torch.backends.registry import backend_type
from hemm_torch.compiler.blueprint import Blueprint
from hemm_torch.compiler.executor import Executor
from hemm_torch.compiler.packing import Packer, Packing
from hemm_torch.compiler.planner import Decisions
from hemm_torch.compiler.program import BootstrapOperation
from hemm_torch.compiler.spec import Spec
from hemm_torch.core.errors import HemmError
from hemm_torch.formats.arrays import INDEX_VECTOR
from hemm_torch.formats.ciphertexts import read_ciphertexts, write_ciphertexts
from hemm_torch.formats.codec import (
    AS_IT_IS,
    BOOL,
    COUNT,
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
from hemm_torch.formats.document import Reader, Writer
from hemm_torch.formats.keys import read_keys, write_keys
from hemm_torch.formats.layouts import POWER_OF_TWO, TILING
from hemm_torch.formats.parameters import LEVEL
from hemm_torch.formats.programs import PROGRAM
from hemm_torch.formats.routines import ROUTINE
from hemm_torch.formats.structures import SCALARS
from hemm_torch.kernels.matmul.algorithm import MapAlgorithm

_BLUEPRINT = record(
    Blueprint,
    lanes=POWER_OF_TWO,
    tilings=many(TILING),
    products=mapping(COUNT, ROUTINE),
    patches=mapping(COUNT, INDEX_VECTOR),
)
_PACKING = fields(
    blueprint=_BLUEPRINT,
    program=PROGRAM,
    maps=mapping(COUNT, TEXT),
    rotations=many(COUNT, list),
    bounds=many(REAL, list),
)
_VAULT = fields(keys=AS_IT_IS, entries=many(row(SCALARS, LEVEL, SIZE)))
_MODEL = fields(
    packings=many(_PACKING, least=1), cache_bytes=REAL, encrypted_weights=BOOL.or_else(False), vault=optional(AS_IT_IS)
)


def write_slots(executor: Executor, writer: Writer) -> Any:
    decisions = executor.decisions
    packings = [
        {
            "blueprint": packing.blueprint,
            "program": packing.program,
            "maps": {position: x.name for position, x in packing.routines.items() if isinstance(x, MapAlgorithm)},
            "rotations": _rotations(packing),
            "bounds": bounds,
        }
        for packing, bounds in zip(decisions.packings, decisions.bounds, strict=True)
    ]
    parts = {
        "packings": packings,
        "cache_bytes": executor.cache.budget,
        "encrypted_weights": decisions.packer.encrypted_weights,
        "vault": executor.vault and _write_vault(executor.vault, writer),
    }
    return _MODEL.write(parts, writer)


def read_slots(data: Any, reader: Reader, common: dict[str, Any]) -> Executor:
    described, budget, encrypted_weights, vault = _MODEL.read(data, reader).values()
    spec, interface, schedules = common["spec"], common["interface"], common["plan"].schedules
    require(len(described) == len(spec.packings) == len(schedules), "its spec or plan is for other packings")
    kind, inputs = backend_type(spec.backend, spec.parameters.scheme), len(spec.inputs)
    packer = Packer(kind, spec.parameters, inputs, {}, budget, encrypted_weights)
    for parts, wanted, schedule in zip(described, spec.packings, schedules, strict=True):
        blueprint, program = parts["blueprint"], parts["program"]
        layouts = [(x.slots, x.lanes, x.features) for x in blueprint.tilings]
        require(layouts == [(spec.parameters.slots, blueprint.lanes, x) for x in program.features], "a tiling is amiss")
        inputs_match = list(wanted.tilings.values()) == list(blueprint.tilings[:inputs])
        require(inputs_match and wanted.level == program.depth, "its spec is for another program")
        require(len(program.input_features) == inputs + len(interface.tape.results), "its program has other inputs")
        require(len(parts["bounds"]) == len(program.outputs) == len(interface.outputs), "it has other outputs")
        bootstraps = any(isinstance(operation, BootstrapOperation) for operation in program.operations)
        require(bootstraps == bool(packer.bootstrapper), "its parameters do not suit its bootstraps")
        require(len(schedule.steps) == len(program.operations), "its plan has other steps")
    packings = [_prepared(packer, parts) for parts in described]
    decisions = Decisions(packer, packings, spec.keys, [parts["bounds"] for parts in described])
    require(vault is None or encrypted_weights, "it has encrypted weights that its plan does not expect")
    vault = None if vault is None else _read_vault(vault, reader, spec)
    return Executor(**common, decisions=decisions, cache=PlaintextCache(budget), vault=vault)


def _prepared(packer: Packer, parts: dict[str, Any]) -> Packing:
    """Nothing is chosen anew: each layer is forced to the algorithm that it had."""
    packing = replace(packer, forced=parts["maps"]).pack(parts["blueprint"], parts["program"])
    # Were an algorithm to change, neither the clients' keys nor encrypted weights would suit it.
    if _rotations(packing) != parts["rotations"]:
        raise HemmError("Its algorithms now rotate otherwise than when it was saved. Convert the model again.")
    return packing


def _rotations(packing: Packing) -> list[int]:
    return sorted({step for work in packing.works for step in work.steps})


def _write_vault(vault: Vault, writer: Writer) -> Any:
    keys = write_keys(vault.evaluator, writer)
    for x in vault.entries.values():
        write_ciphertexts(x, vault.evaluator, writer)
    entries = [(name, x.level, len(x.items)) for name, x in vault.entries.items()]
    return _VAULT.write({"keys": keys, "entries": entries}, writer)


def _read_vault(data: Any, reader: Reader, spec: Spec) -> Vault:
    keys, described = _VAULT.read(data, reader).values()
    evaluator = read_keys(keys, reader, spec.parameters)
    entries = {name: read_ciphertexts(count, level, evaluator, reader) for name, level, count in described}
    return Vault(evaluator, sealed=True, entries=entries)
