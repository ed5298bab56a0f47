"""Finds the values that are images, how far apart their pixels lie, and the grids that could hold them all."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, partial

from hemm_torch.compiler.layout.groups import LayoutGroup
from hemm_torch.ir.convolution import convolution_in
from hemm_torch.ir.graph import Graph, Linear, Node
from hemm_torch.ir.weights import Sparse
from hemm_torch.layouts.image import Grid, Image
from hemm_torch.layouts.tiling import Tiling

# With fewer places, a ciphertext has too few diagonals for the layout to matter.
_LEAST_PLANE = 16
# On a grid that is finer still, more diagonals are partly empty, and none is spared.
_MOST_GRIDS = 3


def find_images(graph: Graph, groups: Mapping[Node, LayoutGroup]) -> dict[LayoutGroup, Image]:
    """Returns the groups with as many axes of pixels as the first sliding window has. Gaps follow the strides."""
    layers = [node for node in graph.nodes if isinstance(node, Linear)]
    if not (dims := next(filter(None, map(_window_dims, layers)), 0)):
        return {}
    axes = {group: own for group in dict.fromkeys(groups.values()) if (own := _axes(group, dims))}
    pixels = {group: [size for size, _ in own[-dims:]] for group, own in axes.items()}
    gaps: dict[LayoutGroup, list[Fraction]] = {}

    def by_size(group: LayoutGroup) -> list[Fraction]:
        return gaps.setdefault(group, _ratios(next(iter(pixels.values())), pixels[group]))

    for node in layers:
        source, target = groups[node.sources[0]], groups[node]
        if source in axes and target in axes and target not in gaps:
            steps = zip(by_size(source), _strides(node, pixels[source], pixels[target]), strict=True)
            gaps[target] = [gap * stride for gap, stride in steps]
    return {group: Image(own, tuple(by_size(group))) for group, own in axes.items()}


def image_layouts(images: Mapping[LayoutGroup, Image], slots: int, lanes: int) -> list[dict[LayoutGroup, Tiling]]:
    """Returns a tiling for every image, on each grid that is worth pricing."""
    found = []
    for grid, own in list(_grids(images, slots // lanes))[-_MOST_GRIDS:]:
        tiling = cache(partial(grid.tiling, slots=slots, lanes=lanes))
        found.append({group: tiling(image) for group, image in own.items()})
    return found


def _grids(images: Mapping[LayoutGroup, Image], width: int) -> Iterator[tuple[Grid, Mapping[LayoutGroup, Image]]]:
    """Yields the finest grid that fits a ciphertext, and then coarser ones while a phase fills a whole ciphertext."""
    factors = list(map(min, zip(*(image.gaps for image in images.values()), strict=True)))
    is_first = True
    while width >= _LEAST_PLANE:
        images = {group: image.on_coarser_grid(factors) for group, image in images.items()}
        grid, factors = Grid.around(images.values()), [Fraction(2)] * len(factors)
        split = (image for image in images.values() if math.prod(image.phases) > 1)
        if not is_first and all(image.channels * grid.plane < width for image in split):
            return
        if grid.plane <= width:
            is_first = False
            yield grid, images
        if grid.plane <= _LEAST_PLANE:
            return


def _window_dims(layer: Linear) -> int:
    """Returns along how many axes a convolution or a pooling slides, or 0 for any other layer."""
    if own := convolution_in(layer.weights):
        return len(own.stride)
    is_pooling = isinstance(layer.weights, Sparse) and layer.weights.name == "pool"
    return is_pooling * (len(layer.shape) - (len(layer.groups) > 1))


def _axes(group: LayoutGroup, dims: int) -> tuple[tuple[int, int], ...] | None:
    """Returns the axes of a group that has several pixels. What a convolution writes or reads tells them best."""
    convolutions = [layer for layer in group.layers if convolution_in(layer.weights)]
    written = [layer.axes_in_order for layer in convolutions if layer in group.members]
    read = [layer.sources[0] for layer in convolutions if layer.sources[0] in group.members]
    seen = (node.axes or node.axes_in_order for node in (*read, *group.members))
    for axes in sorted((*written, *seen), key=lambda axes: len(axes) <= dims):
        sizes = [size for size, _ in axes]
        if len(axes) >= dims and math.prod(sizes) == group.features:
            return axes if math.prod(sizes[-dims:]) > 1 else None
    return None


def _strides(layer: Linear, source: Sequence[int], target: Sequence[int]) -> list[Fraction]:
    """Returns how many pixels of its source a layer moves on by, for each of its own."""
    if (own := convolution_in(layer.weights)) is None or len(own.stride) != len(source):
        return _ratios(source, target)
    parts = zip(_ratios(source, own.source[1:]), own.stride, _ratios(own.target[1:], target), strict=True)
    return [before * Fraction(stride) ** (-1 if own.transposed else 1) * after for before, stride, after in parts]


def _ratios(before: Sequence[int], after: Sequence[int]) -> list[Fraction]:
    """Returns the whole number, or its reciprocal, that each size has been divided by."""
    return [Fraction(max(1, round(x / y)), max(1, round(y / x))) for x, y in zip(before, after, strict=True)]
