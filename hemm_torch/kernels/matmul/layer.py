"""What the kernels share that apply a layer's weights between any two tilings."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hemm_torch.ir.convolution import convolution_in
from hemm_torch.ir.weights import Sparse
from hemm_torch.kernels.matmul.algorithm import ON_ONE_SLOT, Algorithm, Kernel, MatrixProduct
from hemm_torch.kernels.matmul.task import Layer, Task
from hemm_torch.layouts.conversion import Places, in_inner_lanes
from hemm_torch.layouts.diagonals import PlacedMatrix
from hemm_torch.layouts.patches import patch_places
from hemm_torch.layouts.pixel_lanes import PixelLanes
from hemm_torch.layouts.tiling import Tiling

# A larger layer keeps its zeros, as writing it out would take gigabytes.
_LARGEST_PRUNED = 2**24


@dataclass(frozen=True, eq=False)
class LayerKernel(Kernel, Algorithm):
    """A kernel that reads and writes the layouts that the planner has fixed. Its class is its algorithm."""

    source: Tiling
    target: Tiling

    @classmethod
    def objection_to(cls, task: Task) -> str | None:
        if task.slots == 1:
            return ON_ONE_SLOT
        return None if task.layer else "it needs one operand to be constant weights"

    @property
    def algorithm_name(self) -> str:
        return self.name

    def fits(self, product: MatrixProduct) -> bool:
        layouts = [x.type.layout for x in (*product.sources, product.result)]
        return layouts == [self.source, self.target] and product.is_typed(self.depth, "encoding")

    @property
    def depth(self) -> int:
        return 1


def placed_weights(
    layer: Layer, *, keeps_zeros: bool = False, in_lanes: bool = True
) -> tuple[PlacedMatrix, Tiling, Tiling]:
    """Returns the layer as a map from places to places, and the two tilings that those places belong to.

    If `in_lanes` allows it and each group or pixel keeps to an inner lane, these are tilings in which every one is a
    row of its own. Entries that are zero are left out where that may empty a diagonal, unless it `keeps_zeros`.
    """
    weights, source, target = layer.weights, layer.source, layer.target
    if in_lanes and (lanes := pixel_lanes(layer, source.size)) and (placed := lanes.reading(source)):
        return placed
    if not (in_lanes and (places := in_inner_lanes(weights.shape[0], layer.groups, source, target))):
        weights = weights.over_groups(layer.groups, source.features)
        places = Places(source.places, target.sources, source, target)
        if layer.windows:
            columns, size = patch_places(weights.matrix, layer.windows), source.size
            weights = Sparse(replace(weights.matrix, shape=(weights.shape[0], size), columns=columns))
            places = Places(np.arange(size), target.sources, source.with_features(size), target)
    looks_at_zeros = not keeps_zeros and weights.is_pruned and weights.entries <= _LARGEST_PRUNED
    if looks_at_zeros or not (matrix := weights.implicit and places.of_implicit(weights.implicit)):
        listed = places.of(weights.matrix)
        return listed if keeps_zeros else listed.without_zeros(), places.source, places.target
    return matrix, places.source, places.target


def pixel_lanes(layer: Layer, most_places: float) -> PixelLanes | None:
    """Returns a convolution as a dense product, if it has that form and its windows take at most that many places."""
    own = convolution_in(layer.weights)
    if own is None or layer.windows or own.groups > 1 or math.prod(own.target[1:]) * own.window_size > most_places:
        return None
    matrix = layer.weights.over_groups(layer.groups, layer.source.features).implicit
    return PixelLanes.of(matrix, layer.target) if matrix else None
