"""Values that must lie alike, and the layouts that they take unless a matrix product asks for its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hemm_torch.compiler.graph import Graph, Linear, MatMul, Node, Sum
from hemm_torch.core.sparse import Indices
from hemm_torch.layouts.tiling import EMPTY, Tiling, power_of_two_above

_LARGEST_FOLLOWED = 2**23
_MOST_WASTE = 2


@dataclass(eq=False)
class Family:
    """Values that element-wise operations join."""

    features: int
    members: list[Node] = field(default_factory=list)
    layers: list[Linear] = field(default_factory=list)
    """Those that read or write a member."""

    @property
    def tolerates_junk(self) -> bool:
        """Products and polynomials would blow it up."""
        return all(not node.sources or isinstance(node, Sum | Linear | MatMul) for node in self.members)


def find_families(graph: Graph) -> dict[Node, Family]:
    families = {node: Family(node.features, [node]) for node in (*graph.inputs, *graph.nodes)}
    for node in graph.nodes:
        for source in () if isinstance(node, Linear | MatMul) else node.sources:
            if (joined := families[source]) is not families[node]:
                joined.members += families[node].members
                families.update(dict.fromkeys(families[node].members, joined))
    for node in graph.nodes:
        if isinstance(node, Linear):
            for family in {families[node], families[node.sources[0]]}:
                family.layers.append(node)
    return families


def complete_layouts(
    graph: Graph, families: Mapping[Node, Family], fixed: Mapping[Family, Tiling], slots: int, lanes: int
) -> dict[Family, Tiling]:
    """Where a layer treats groups alike, such as tokens, each gets an inner lane, and keeps it through other layers.

    The layer then costs what it would on that many rows. All else lies in order.
    """
    layouts, natural = dict(fixed), Tiling(slots, lanes, 1)
    layers = [(node, families[node.sources[0]], families[node]) for node in graph.nodes if isinstance(node, Linear)]

    def settle(family: Family, features: Indices, their_lanes: Indices, inner: int) -> None:
        if family not in layouts and (tiling := _in_lanes(natural, family.features, features, their_lanes, inner)):
            layouts[family] = tiling

    def follow(known: Family, unknown: Family, known_features: Indices, unknown_features: Indices) -> None:
        tiling = layouts[known]
        settle(unknown, unknown_features, tiling.places[known_features] % tiling.inner, tiling.inner)

    for node, source, target in layers:
        if node.weighted and node.groups is not None and len(node.groups) > 1:
            inner, numbers = power_of_two_above(len(node.groups)), np.arange(len(node.groups))
            settle(source, node.groups.ravel(), numbers.repeat(node.groups.shape[1]), inner)
            settle(target, np.arange(node.features), numbers.repeat(node.weights.shape[0]), inner)
    for node, source, target in (*layers, *reversed(layers), *layers):
        has_lanes = [family in layouts and layouts[family].inner > 1 for family in (source, target)]
        if any(has_lanes) and not (source in layouts and target in layouts) and node.entries <= _LARGEST_FOLLOWED:
            if has_lanes[0]:
                follow(source, target, node.matrix.columns, node.matrix.rows)
            else:
                follow(target, source, node.matrix.rows, node.matrix.columns)
    return {family: natural.with_features(family.features) for family in families.values()} | layouts


def _in_lanes(like: Tiling, count: int, features: Indices, their_lanes: Indices, inner: int) -> Tiling | None:
    """Each feature in its lane, in order; `None` if one has no lane or several, or the lanes are too uneven."""
    lane_of = np.full(count, EMPTY)
    lane_of[features] = their_lanes
    if inner > like.width or (lane_of == EMPTY).any() or (lane_of[features] != their_lanes).any():
        return None
    order, lengths = np.argsort(lane_of, kind="stable"), np.bincount(lane_of)
    if lengths.max() * inner > _MOST_WASTE * count:
        return None
    ranks = np.arange(count) - (lengths.cumsum() - lengths).repeat(lengths)
    sources = np.full(lengths.max() * inner, EMPTY)
    sources[ranks * inner + lane_of[order]] = order
    return Tiling(like.slots, like.lanes, count, sources, inner=inner)
