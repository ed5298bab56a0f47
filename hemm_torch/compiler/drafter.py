"""Finds the blueprints of one ring that are worth pricing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from hemm_torch.compiler.blueprint import Blueprint, Draft, Hopeless, Setting
from hemm_torch.compiler.graph import Linear, MatMul, Node, PlainInput
from hemm_torch.core.sparse import Indices
from hemm_torch.kernels.matmul.choice import product_algorithms
from hemm_torch.kernels.matmul.registry import NotApplicable
from hemm_torch.kernels.matmul.routine import ProductRoutine
from hemm_torch.layouts.patches import unroll
from hemm_torch.layouts.tiling import power_of_two_above

# Kernels gain from lanes that are filled, so only the most lanes that work are compared.
_LANES_COMPARED = 3
_LARGEST_UNROLLED = 2**22


class Drafter:
    def __init__(self, setting: Setting) -> None:
        self.setting, self._graph, self._families, self._forced = (
            setting,
            setting.graph,
            setting.families,
            setting.forced,
        )
        kernel_names = product_algorithms()
        self._products = [x for x in self._graph.nodes if isinstance(x, MatMul) or self._forced.get(x) in kernel_names]
        # Any other layer would need conversions that cost more than a kernel can save.
        self._optional: list[Node] = [
            node
            for node in self._graph.outputs
            if isinstance(node, Linear) and node not in self._forced and node.is_dense and self._stands_alone(node)
        ]

    def blueprints(self, rows: int, *, short_periods: bool = False) -> Iterator[Blueprint]:
        """`short_periods` says that a value is cheaper if it repeats within its ciphertext."""
        most = min(power_of_two_above(rows), self.setting.slots)
        lanes = [most >> bit for bit in range(most.bit_length())]
        if self._products:
            yield from self._with_kernels(lanes, self._products)
            return
        # Fewer lanes than leave room for the widest value only repeat it, at the same cost.
        widest = max(node.features for node in self._families)
        fewest = max(1, self.setting.slots // power_of_two_above(widest))
        for count in sorted({*lanes, fewest, self.setting.slots}):
            blueprint = Draft(self.setting, count, []).finished()
            # Patches in lanes that no row asks for would multiply the upload, to save a rotation or two.
            patched = self._with_patches(blueprint) if count <= most else []
            yield from [blueprint] * (count >= fewest or short_periods) + patched
        if self._optional:
            yield from self._with_kernels(lanes, self._optional)

    def for_large_batches(self) -> Blueprint:
        self.setting.hopeless_seconds = math.inf
        return self._drafted(self.setting.slots, self._products, None, 1)

    def _with_kernels(self, lanes: list[int], nodes: list[Node]) -> Iterator[Blueprint]:
        compared, refusal = 0, None
        for count in lanes:
            try:
                drafts = {
                    tuple(x.kernel for x in draft.products.values()): draft for draft in self._drafts(count, nodes)
                }
            except NotApplicable as error:
                refusal = error
                continue
            for blueprint in drafts.values():
                yield from [blueprint, *self._with_patches(blueprint)]
            if (compared := compared + 1) == _LANES_COMPARED:
                break
        if not compared and refusal:
            raise refusal

    def _drafts(self, lanes: int, nodes: list[Node]) -> Iterator[Blueprint]:
        """The choices are greedy, so several products are also drafted with one algorithm throughout."""
        preferences: list[str | None] = [None]
        if len(nodes) > 1 and not set(nodes) <= set(self._forced):
            for name in (name for name, kind in product_algorithms().items() if kind.places_members):
                with suppress(Hopeless):
                    yield (blueprint := self._drafted(lanes, nodes, name, None))
                    if self._keeps_inner_lanes(blueprint):
                        return
            operands = [self._families[source] for node in nodes for source in node.sources]
            if any(x.tolerates_junk and any(isinstance(member, MatMul) for member in x.members) for x in operands):
                preferences += product_algorithms()
        for preferred in preferences:
            with suppress(Hopeless):
                yield from self._ever_shallower(lanes, nodes, preferred)

    def _keeps_inner_lanes(self, blueprint: Blueprint) -> bool:
        """Then nothing is converted, where any other kernel would have to move every element."""
        usual = self.setting.layouts(blueprint.lanes, ())

        def keeps(node: Node, routine: ProductRoutine) -> bool:
            inner = usual[self._families[node.sources[-1]]].inner
            return routine.is_direct and routine.kernel.algorithm.inner_lanes == inner > 1

        return all(keeps(self._graph.nodes[position], routine) for position, routine in blueprint.products.items())

    def _ever_shallower(self, lanes: int, nodes: list[Node], preferred: str | None) -> Iterator[Blueprint]:
        """A kernel's depth makes everything before it dearer, which its own time does not show."""
        yield (first := self._drafted(lanes, nodes, preferred, None))
        for levels in range(1, max(routine.kernel.work.depth for routine in first.products.values())):
            yield self._drafted(lanes, nodes, preferred, levels)

    def _drafted(self, lanes: int, nodes: list[Node], preferred: str | None, levels: int | None) -> Blueprint:
        draft = Draft(self.setting, lanes, nodes)
        for node in nodes:
            try:
                draft.add_product(node, preferred, levels)
            except NotApplicable as error:
                raise error.at(node.names[0]) from None
        return draft.finished()

    def _with_patches(self, blueprint: Blueprint) -> list[Blueprint]:
        tilings, patches = list(blueprint.tilings), {}
        for position, (value, sources, places) in self._unrollings.items():
            if position not in blueprint.products and tilings[value].sources is None:
                tilings[value], patches[position] = replace(tilings[value], sources=sources), places
        return [replace(blueprint, tilings=tuple(tilings), patches=patches)] if patches else []

    @cached_property
    def _unrollings(self) -> dict[int, tuple[int, Indices, Indices]]:
        return {
            position: (self._graph.inputs.index(node.sources[0]), *unrolling)
            for position, node in enumerate(self._graph.nodes)
            if isinstance(node, Linear)
            and self._is_only_reader(node)
            and node.entries <= _LARGEST_UNROLLED
            and (unrolling := unroll(node.matrix))
        }

    def _is_only_reader(self, node: Linear) -> bool:
        source = node.sources[0]
        return not source.sources and not isinstance(source, PlainInput) and self._graph.uses[source] == 1

    def _stands_alone(self, node: Linear) -> bool:
        return node.weighted and self._is_only_reader(node) and self._graph.uses[node] == 1
