"""Values that must lie alike, and the layouts that they take unless a matrix product asks for its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hemm_torch.core import EMPTY, Indices
from hemm_torch.ir.graph import Graph, Linear, MatMul, Node, Sum
from hemm_torch.layouts.tiling import Tiling, power_of_two_above

_LARGEST_FOLLOWED = 2**23
_MOST_WASTE = 2


@dataclass(eq=False)
class LayoutGroup:
    """Values that element-wise operations join, and that therefore share a layout."""

    features: int
    members: list[Node] = field(default_factory=list)
    layers: list[Linear] = field(default_factory=list)
    """The layers that read or write a member."""

    @property
    def tolerates_junk(self) -> bool:
        """Whether empty places may hold leftovers, which products and polynomials would blow up."""
        return all(not node.sources or isinstance(node, Sum | Linear | MatMul) for node in self.members)


def find_groups(graph: Graph) -> dict[Node, LayoutGroup]:
    groups = {node: LayoutGroup(node.features, [node]) for node in (*graph.inputs, *graph.nodes)}
    for node in graph.nodes:
        for source in () if isinstance(node, Linear | MatMul) else node.sources:
            if (joined := groups[source]) is not groups[node]:
                joined.members += groups[node].members
                groups.update(dict.fromkeys(groups[node].members, joined))
    for node in graph.nodes:
        if isinstance(node, Linear):
            for group in {groups[node], groups[node.sources[0]]}:
                group.layers.append(node)
    return groups


def complete_layouts(
    graph: Graph, groups: Mapping[Node, LayoutGroup], fixed: Mapping[LayoutGroup, Tiling], slots: int, lanes: int
) -> dict[LayoutGroup, Tiling]:
    """Returns a layout for every group, given those that are `fixed`.

    Where a layer treats parts of a row alike, such as tokens, each gets an inner lane and keeps it through other
    layers. The layer then costs what it would on that many rows. All else lies in order.
    """
    layouts, natural = dict(fixed), Tiling(slots, lanes, 1)
    layers = [(node, groups[node.sources[0]], groups[node]) for node in graph.nodes if isinstance(node, Linear)]

    def settle(group: LayoutGroup, features: Indices, their_lanes: Indices, inner: int) -> None:
        if group not in layouts and (tiling := _in_lanes(natural, group.features, features, their_lanes, inner)):
            layouts[group] = tiling

    def follow(known: LayoutGroup, unknown: LayoutGroup, known_features: Indices, unknown_features: Indices) -> None:
        tiling = layouts[known]
        settle(unknown, unknown_features, tiling.places[known_features] % tiling.inner, tiling.inner)

    for node, source, target in layers:
        if node.weights.is_layer and len(node.groups) > 1:
            inner, numbers = power_of_two_above(len(node.groups)), np.arange(len(node.groups))
            settle(source, node.groups.ravel(), numbers.repeat(node.groups.shape[1]), inner)
            settle(target, np.arange(node.features), numbers.repeat(node.weights.shape[0]), inner)
    for node, source, target in (*layers, *reversed(layers), *layers):
        has_lanes = [group in layouts and layouts[group].inner > 1 for group in (source, target)]
        if any(has_lanes) and not (source in layouts and target in layouts) and node.entries <= _LARGEST_FOLLOWED:
            if has_lanes[0]:
                follow(source, target, node.whole.matrix.columns, node.whole.matrix.rows)
            else:
                follow(target, source, node.whole.matrix.rows, node.whole.matrix.columns)
    return {group: natural.with_features(group.features) for group in groups.values()} | layouts


def _in_lanes(like: Tiling, count: int, features: Indices, their_lanes: Indices, inner: int) -> Tiling | None:
    """Puts each feature in its lane. It returns `None` if one has no lane or several, or the lanes are uneven."""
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
