"""Decides the ring, the packings and the keys for a calibrated graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, TypeAlias

from hemm_torch.backends.protocol import Backend, KeyRequest
from hemm_torch.compiler.blueprint import Setting
from hemm_torch.compiler.drafter import Drafter
from hemm_torch.compiler.graph import Graph, Linear, MatMul, Node, PlainInput
from hemm_torch.compiler.lowering import Toll
from hemm_torch.compiler.options import Options
from hemm_torch.compiler.packing import MAX_BLOCK_BYTES, Packer, Packing
from hemm_torch.compiler.program import Program
from hemm_torch.compiler.sizing import Sizer
from hemm_torch.core.errors import HemmError
from hemm_torch.core.parameters import Parameters
from hemm_torch.kernels.matmul.choice import Clock, product_algorithms
from hemm_torch.kernels.matmul.grids.pool import Side
from hemm_torch.kernels.matmul.registry import NotApplicable

Lower: TypeAlias = Callable[[tuple[tuple[int, Toll], ...]], Program]

_RINGS_COMPARED = 2


@dataclass(frozen=True)
class Decisions:
    packer: Packer
    packings: list[Packing]
    keys: KeyRequest
    bounds: list[list[float]]
    """For each packing and output, the largest value that decrypts."""

    @property
    def parameters(self) -> Parameters:
        return self.packer.parameters

    @property
    def backend(self) -> type[Backend]:
        return self.packer.kind

    def seconds_for(self, rows: Sequence[int]) -> float:
        return sum(min(packing.seconds_for(count) for packing in self.packings) for count in rows)


class TooDeep(HemmError):
    """No ring holds the program without bootstraps."""


class _Rank(NamedTuple):
    too_large: bool
    not_as_published: bool
    seconds: float


_WORST = _Rank(True, True, math.inf)


class Planner:
    def __init__(self, graph: Graph, lower: Lower, sizer: Sizer, options: Options) -> None:
        self._graph, self._lower, self._sizer, self._options = graph, cache(lower), sizer, options
        self._forced = forced_algorithms(graph, options.algorithm)
        self._packer = cache(partial(new_packer, graph, options))
        self._refusal: NotApplicable | None = None

    def decide(self, rows: Sequence[int], *, batched: bool) -> Decisions:
        """The decisions with the least predicted time for blocks of these many rows."""
        # A larger ring may hold a product in fewer blocks, and so win from further behind.
        rings_left = _RINGS_COMPARED + any(isinstance(node, MatMul) for node in self._graph.nodes)
        best, least = None, _WORST
        for ring in self._sizer.rings:
            if drafter := self._drafter(ring):
                found = self._on_ring(ring, drafter, rows, least)
                if found and (rank := self._rank(found[1], rows)) < least:
                    best, least = (*found, drafter), rank
                if best and not (rings_left := rings_left - 1):
                    break
        if best is None:
            raise self._refusal or _no_ring(self._lower(()), self._sizer, self._options)
        parameters, packings, drafter = best
        packer = self._packer(parameters)
        if batched and not self._forced and not self._options.encrypt_weights:
            packings += self._for_large_batches(parameters, drafter, packings)
        packings = list({packing.blueprint: packing for packing in packings}.values())
        bounds = [self._sizer.bounds(parameters, packing.program) for packing in packings]
        return Decisions(packer, packings, packer.key_request(packings), bounds)

    def _drafter(self, ring: int) -> Drafter | None:
        """`None` if the ring cannot hold even the shallowest program."""
        program = self._lower(())
        if (parameters := self._sizer.estimate(ring, program)) is None:
            return None
        backend, depths = (
            self._packer(parameters).backend,
            dict(zip(self._graph.nodes, program.operations, strict=True)),
        )

        def clock(node: Node) -> Clock:
            return Clock(backend, program.depth - depths[node].depth + 1)

        return new_drafter(self._graph, self._options, clock, parameters.slots)

    def _on_ring(
        self, ring: int, drafter: Drafter, rows: Sequence[int], to_beat: _Rank
    ) -> tuple[Parameters, list[Packing]] | None:
        chosen: list[Packing] = []
        for count in rows:
            if (packing := self._fastest(ring, drafter, count, to_beat)) is None:
                return None
            chosen.append(next((x for x in chosen if x.blueprint.tilings == packing.blueprint.tilings), packing))
        if (parameters := self._sizer.parameters(ring, [packing.program for packing in chosen])) is None:
            return None
        return (parameters, [self._packer(parameters).repriced(packing) for packing in chosen])

    def _fastest(self, ring: int, drafter: Drafter, rows: int, to_beat: _Rank) -> Packing | None:
        """Exact parameters are dear to find, so they are found only for drafts whose estimate could win."""
        best, least = None, to_beat
        drafter.setting.hopeless_seconds = (
            math.inf if to_beat.too_large or to_beat.not_as_published else to_beat.seconds
        )
        for draft in sorted(self._estimates(ring, drafter, rows), key=lambda draft: self._rank([draft], [rows])):
            if self._rank([draft], [rows]) >= least:
                break
            if parameters := self._sizer.parameters(ring, [draft.program]):
                packing = self._packer(parameters).repriced(draft)
                if (rank := self._rank([packing], [rows])) < least:
                    best, least = packing, rank
        return best

    def _estimates(self, ring: int, drafter: Drafter, rows: int) -> Iterator[Packing]:
        try:
            blueprints = list(drafter.blueprints(rows))
        except NotApplicable as error:
            self._refusal = error
            return
        self._refusal, refusals = None, []
        for blueprint in blueprints:
            program = self._lower(blueprint.tolls)
            if parameters := self._sizer.estimate(ring, program):
                try:
                    yield self._packer(parameters).pack(blueprint, program)
                except NotApplicable as error:
                    refusals.append(error)
        if refusals and len(refusals) == len(blueprints):
            self._refusal = refusals[-1]

    def _rank(self, packings: Sequence[Packing], rows: Sequence[int]) -> _Rank:
        forced = [
            routine.kernel.algorithm
            for packing in packings
            for position, routine in packing.blueprint.products.items()
            if self._graph.nodes[position] in self._forced
        ]
        return _Rank(
            any(packing.block_bytes > MAX_BLOCK_BYTES for packing in packings),
            not all(algorithm.as_published for algorithm in forced),
            sum(map(Packing.seconds_for, packings, rows)),
        )

    def _for_large_batches(self, parameters: Parameters, drafter: Drafter, packings: list[Packing]) -> list[Packing]:
        """A ciphertext for each feature needs no rotation key, so any model can offer it."""
        widest = max(self._lower(()).features) * len(parameters.base)
        if any(x.lanes == parameters.slots for x in packings) or 32 * parameters.slots * widest > MAX_BLOCK_BYTES:
            return []
        blueprint = drafter.for_large_batches()
        program = self._lower(blueprint.tolls)
        if not any(program is packing.program for packing in packings) and not self._sizer.serves(parameters, program):
            return []
        packing = self._packer(parameters).pack(blueprint, program)
        return [packing] if packing.block_bytes <= MAX_BLOCK_BYTES else []


def new_drafter(graph: Graph, options: Options, clock: Callable[[Node], Clock], slots: int) -> Drafter:
    weights = Side.ENCRYPTED_WEIGHTS if options.encrypt_weights else Side.WEIGHTS
    return Drafter(Setting(graph, clock, slots, forced_algorithms(graph, options.algorithm), weights))


def new_packer(graph: Graph, options: Options, parameters: Parameters) -> Packer:
    forced = forced_algorithms(graph, options.algorithm)
    return Packer(
        options.backend_type,
        parameters,
        sum(not isinstance(node, PlainInput) for node in graph.inputs),
        {position: forced[node] for position, node in enumerate(graph.nodes) if node in forced},
        options.cache_bytes,
        options.encrypt_weights,
    )


def forced_algorithms(graph: Graph, algorithm: str | Mapping[str, str] | None) -> dict[Node, str]:
    """The option, and then what `hemm.matmul` asked for within the model."""
    products = [node for node in graph.nodes if isinstance(node, Linear | MatMul)]
    forced: dict[Node, str] = {}
    if isinstance(algorithm, str):
        # A kernel is for real matrices, and not for the maps that only move or sum values.
        is_kernel = algorithm in product_algorithms()
        forced = {node: algorithm for node in products if not is_kernel or isinstance(node, MatMul) or node.weighted}
    elif algorithm is not None:
        known = list(dict.fromkeys(name for node in products for name in node.names))
        if unknown := [name for name in algorithm if name not in known]:
            raise HemmError(
                f"algorithm names the layers {unknown}, which are not matrix products of this model. "
                f"These are: {known}."
            )
        forced = {node: algorithm[name] for node in products for name in reversed(node.names) if name in algorithm}
    return forced | {node: node.algorithm for node in products if node.algorithm}


def _no_ring(program: Program, sizer: Sizer, options: Options) -> HemmError:
    layers = ", ".join(f"{name}: {levels}" for name, levels in program.levels_by_layer.items())
    return TooDeep(
        f"No parameters hold depth {program.depth} with {sizer.demand} at security={options.security}, "
        f"up to ring degree {sizer.rings[-1]}. Levels by layer: {layers}. Lower the precision, raise the tolerance, "
        "normalize inputs of very different sizes, or use a shallower model. The native and openfhe backends can "
        "bootstrap CKKS at security=128, which lifts the limit on depth."
    )
