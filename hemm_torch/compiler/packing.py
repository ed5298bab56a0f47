"""A blueprint with its program: an algorithm for each layer, and what it all costs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from hemm_torch.backends.cache import plaintext_bytes
from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import Backend, KeyRequest
from hemm_torch.backends.rotations import composing_keys
from hemm_torch.compiler.blueprint import Blueprint
from hemm_torch.compiler.emulation import element_wise_work
from hemm_torch.compiler.program import (
    BootstrapOperation,
    LinearOperation,
    Machine,
    MatMulOperation,
    Operation,
    Program,
    SumOperation,
    Value,
)
from hemm_torch.core.counts import Counts, Work
from hemm_torch.core.parameters import Parameters
from hemm_torch.core.sparse import Matrix
from hemm_torch.kernels.bootstrap.method import Bootstrapper
from hemm_torch.kernels.bootstrap.registry import bootstrapper_for
from hemm_torch.kernels.matmul.algorithm import LinearMap, MapAlgorithm
from hemm_torch.kernels.matmul.choice import SECONDS_PER_BYTE_SENT, Clock, choose_map
from hemm_torch.kernels.matmul.registry import NotApplicable
from hemm_torch.kernels.matmul.routine import ProductRoutine
from hemm_torch.layouts.conversion import Places, in_inner_lanes

Routine: TypeAlias = MapAlgorithm | ProductRoutine
Routines: TypeAlias = dict[int, Routine]

MAX_KEY_BYTES = 2**29
# Apart from the keys of bootstrapping itself, which are about as large.
_MAX_BOOTSTRAPPED_KEY_BYTES = 2**31
# A packing whose ciphertexts would pass this in memory is used only if nothing else will do.
MAX_BLOCK_BYTES = 2**32


@dataclass(frozen=True, eq=False)
class Packing:
    """The program prepared for one block of rows. Work and times are those of a block."""

    blueprint: Blueprint
    program: Program
    routines: Routines
    works: list[Work]
    """For each operation, by the levels that the program has spent."""
    seconds: list[float]
    client_seconds: float
    bytes_up: int
    bytes_down: int
    block_bytes: int
    bootstrapper: Bootstrapper | None

    @property
    def lanes(self) -> int:
        return self.blueprint.lanes

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds) + self.client_seconds + (self.bytes_up + self.bytes_down) * SECONDS_PER_BYTE_SENT

    def seconds_for(self, rows: int) -> float:
        return -(-rows // self.lanes) * self.total_seconds

    def machine(self, evaluator: Evaluator, constants: Constants) -> Machine:
        multiply = partial(self._multiply, evaluator)
        return Machine(evaluator, constants, self.blueprint.tilings, multiply, self.bootstrapper)

    def _multiply(
        self, evaluator: Evaluator, position: int, inputs: Sequence[Value], constants: Constants
    ) -> Ciphertexts:
        routine, sources = self.routines[position], self.program.operations[position].sources
        blocks = [
            x.split(self.blueprint.tilings[source].tiles)
            if isinstance(x, Ciphertexts)
            else [x[start : start + self.lanes] for start in range(0, len(x), self.lanes)]
            for x, source in zip(inputs, sources, strict=True)
        ]
        if isinstance(routine, MapAlgorithm):
            return Ciphertexts.join([routine.run(evaluator, block, constants) for block in blocks[0]])
        return Ciphertexts.join([routine.run(evaluator, block, constants) for block in zip(*blocks, strict=True)])


@dataclass(frozen=True)
class Packer:
    """Prepares and prices packings on one set of parameters."""

    kind: type[Backend]
    parameters: Parameters
    encrypted_inputs: int
    forced: Mapping[int, str]
    """By position."""
    cache_bytes: int
    encrypted_weights: bool

    @cached_property
    def backend(self) -> Backend:
        return self.kind(self.parameters)

    @cached_property
    def bootstrapper(self) -> Bootstrapper | None:
        return bootstrapper_for(self.parameters)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def pack(self, blueprint: Blueprint, program: Program) -> Packing:
        return self.priced(blueprint, program, self.routines(blueprint, program))

    def routines(self, blueprint: Blueprint, program: Program, level: int | None = None) -> Routines:
        """The fastest for each product, at its own level or at the given one."""
        return {
            position: self._routine(blueprint, program, position, level or program.depth - operation.depth + 1)
            for position, operation in enumerate(program.operations)
            if isinstance(operation, LinearOperation | MatMulOperation)
        }

    def repriced(self, packing: Packing) -> Packing:
        """For a packing from other parameters of the same ring."""
        return self.priced(packing.blueprint, packing.program, packing.routines)

    def key_request(self, packings: Sequence[Packing]) -> KeyRequest:
        return self._key_request([(packing.program, work) for packing in packings for work in packing.works])

    def _key_request(self, works: Sequence[tuple[Program, Work]]) -> KeyRequest:
        parameters, size = self.backend.parameters, self.backend.key_size
        rotations: dict[int, int] = {}
        relinearization = 0
        for program, work in works:
            limbs = [parameters.limbs(program.depth - spent) for spent in range(program.depth + 1)]
            rotations |= {step: max(rotations.get(step, 0), limbs[spent]) for step, spent in work.steps.items()}
            relinearized = (limbs[spent] for spent, counts in work.counts.items() if counts.relinearizations)
            relinearization = max(relinearization, *relinearized, 0)
        request = KeyRequest(dict(sorted(rotations.items())), relinearization)
        if rotations and size(request) > (_MAX_BOOTSTRAPPED_KEY_BYTES if self.bootstrapper else MAX_KEY_BYTES):
            request = min(request, replace(request, rotations=composing_keys(rotations, parameters.slots)), key=size)
        return request.merged(self.bootstrapper.keys) if self.bootstrapper else request

    def _routine(self, blueprint: Blueprint, program: Program, position: int, level: int) -> Routine:
        operation = program.operations[position]
        if isinstance(operation, MatMulOperation):
            return replace(blueprint.products[position], factor=operation.factor)
        assert isinstance(operation, LinearOperation)
        if position in blueprint.products:
            return replace(blueprint.products[position], weights=operation.weights.dense().reshape(1, -1))
        clock = Clock(self.backend, level)
        try:
            return choose_map(self._problem(blueprint, program, position, operation), clock, self.forced.get(position))
        except NotApplicable as error:
            raise error.at(operation.names[0]) from None

    def _problem(self, blueprint: Blueprint, program: Program, position: int, operation: LinearOperation) -> LinearMap:
        weights, groups = operation.weights, operation.groups
        source, target = (blueprint.tilings[x] for x in (*operation.sources, len(program.input_features) + position))
        places = None if groups is None else in_inner_lanes(weights.shape[0], groups, source, target)
        if places is None:
            reads = source.places
            if position in blueprint.patches:
                source, reads = source.with_features(source.size), np.arange(source.size)
                rows = weights if groups is None else weights.over_groups(groups, source.features)
                weights = Matrix((target.features, source.size), rows.rows, blueprint.patches[position], rows.values)
            elif groups is not None and len(groups) == 1:
                reads = reads[groups[0]]
            elif groups is not None:
                weights = weights.over_groups(groups, source.features)
            places = Places(reads, target.sources, source, target)
        # Skipping the zeros of encrypted weights would show where they are.
        placed = places.for_diagonals(weights, keeps_zeros=self.encrypted_weights)
        return LinearMap(placed, places.source, places.target, self.encrypted_weights, self.kind.traits.hoists_sums)

    def priced(self, blueprint: Blueprint, program: Program, routines: Routines) -> Packing:
        backend, tilings, depths = self.backend, blueprint.tilings, program.depths
        placed = list(zip(program.operations, tilings[len(program.input_features) :], strict=True))
        works = [self.work(x, program.entries(i), routines.get(i), y.tiles) for i, (x, y) in enumerate(placed)]
        works = self._with_cache(program, works)
        limbs = [backend.parameters.limbs(program.depth - depth) for depth in depths]
        clock = Clock(backend, program.depth, self._key_request([(program, work) for work in works]), cached=False)

        sent = sum(tiling.tiles for tiling in tilings[: self.encrypted_inputs])
        received = [(tilings[value].tiles, limbs[value]) for value in program.outputs]
        held = [tiling.tiles * size for tiling, size in zip(tilings, limbs, strict=True)]
        held += [
            work.held * limbs[operation.sources[0]] // 2
            for work, operation in zip(works, program.operations, strict=True)
        ]
        return Packing(
            blueprint,
            program,
            routines,
            works,
            seconds=[
                self.bootstrapper.seconds(tiling.tiles)
                if self.bootstrapper and isinstance(operation, BootstrapOperation)
                else clock.seconds(work)
                for work, (operation, tiling) in zip(works, placed, strict=True)
            ],
            client_seconds=backend.seconds(Counts(encryptions=sent), limbs[0])
            + sum(backend.seconds(Counts(decryptions=count), size) for count, size in received),
            bytes_up=sent * backend.ciphertext_size(limbs[0], fresh=True),
            bytes_down=sum(count * backend.ciphertext_size(size, fresh=False) for count, size in received),
            block_bytes=32 * backend.parameters.slots * max(held),
            bootstrapper=self.bootstrapper,
        )

    def work(self, operation: Operation, entries: Sequence[int], routine: Routine | None, tiles: int) -> Work:
        """For sources that come at these depths."""
        work = Work()
        if isinstance(routine, ProductRoutine):
            work = routine.work(entries)
        elif routine is not None:
            work.include(routine.work, entries[0])
        elif self.bootstrapper and isinstance(operation, BootstrapOperation):
            work.add(operation.depth, self.bootstrapper.counts(tiles))
        else:
            work.include(element_wise_work(operation, entries, self.parameters), times=tiles)
        if self.encrypted_weights and isinstance(operation, LinearOperation | SumOperation):
            work.add(operation.depth, Counts(additions=tiles))
        return work

    def _with_cache(self, program: Program, works: list[Work]) -> list[Work]:
        """Leaves only the encodings of every call: those of plain inputs, and those that the cache has no room for."""
        room, parameters = self.cache_bytes, self.backend.parameters
        for operation, work in zip(program.operations, works, strict=True):
            for spent, counts in work.counts.items() if program.clear_inputs.isdisjoint(operation.sources) else ():
                size = plaintext_bytes(parameters, parameters.limbs(program.depth - spent))
                cached = min(counts.encodings, int(room // size))
                work.counts[spent], room = replace(counts, encodings=counts.encodings - cached), room - cached * size
        return works
