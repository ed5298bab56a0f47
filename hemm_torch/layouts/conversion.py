"""Linear maps between any two tilings."""

import math
from typing import NamedTuple

import numpy as np

from hemm_torch.core.counts import Counts
from hemm_torch.core.sparse import Indices, Matrix
from hemm_torch.layouts.dense import DenseWeights
from hemm_torch.layouts.slot_map import SlotMap, distinct
from hemm_torch.layouts.tiling import EMPTY, Tiling


class Places(NamedTuple):
    """Where a layer reads and writes."""

    reads: Indices
    """The place of each column."""
    writes: Indices | None
    """The row at each place, or `EMPTY`. By default they lie in order."""
    source: Tiling
    target: Tiling

    def of(self, weights: Matrix) -> Matrix:
        """The same weights from places to places."""
        read = Matrix((weights.shape[0], self.source.size), weights.rows, self.reads[weights.columns], weights.values)
        return read if self.writes is None else read.rows_at(self.writes)

    def for_diagonals(self, weights: Matrix, *, keeps_zeros: bool) -> Matrix | DenseWeights:
        """As `of`, but dense weights stay as they are, without a place for each."""
        reads_once = len(distinct(self.reads)) == len(self.reads)
        if self.source.width > 1 and reads_once and DenseWeights.suits(weights, keeps_zeros=keeps_zeros):
            return DenseWeights.of(weights, *self)
        return self.of(weights) if keeps_zeros else self.of(weights).without_zeros()


def conversion(source: Tiling, target: Tiling, factor: float = 1.0) -> SlotMap:
    """Moves each feature to its places in `target`, and leaves zeros in the others."""
    moves = Matrix.diagonal(np.full(source.features, factor))
    return SlotMap(Places(source.places, target.sources, source, target).of(moves), source, target)


def rough_conversion_counts(source: Tiling, target: Tiling) -> Counts:
    """Without the search for the best baby steps, which is most of the cost of preparing a conversion."""
    sources = np.arange(target.features) if target.sources is None else target.sources
    rows = np.flatnonzero(sources != EMPTY)
    columns, span = source.places[sources[rows]], min(source.period, target.period)
    offsets = (columns - rows) & (span - 1)
    diagonals = len(distinct((rows // target.width * source.tiles + columns // source.width) * span + offsets))
    both_steps = (source.tiles + target.tiles) * (math.sqrt(len(distinct(offsets))) - 1)
    rotations = round(min(diagonals, both_steps)) + target.tiles * (source.period // span).bit_length() - target.tiles
    return Counts(
        rotations=rotations,
        decompositions=rotations // 2,
        divisions=rotations // 2,
        plain_multiplications=diagonals,
        encodings=diagonals,
        rescales=target.tiles,
    )


def in_inner_lanes(outputs: int, groups: Indices, source: Tiling, target: Tiling) -> Places | None:
    """A layer with each group as a row, if each keeps to an inner lane and all lie alike there."""
    inner = source.inner
    if inner == 1 or source.junk or target.sources is None or target.size % inner:
        return None
    places, lanes = np.divmod(source.places[groups], inner)
    if (places != places[0]).any() or (lanes != lanes[:, :1]).any() or len(set(lanes[:, 0])) < len(groups):
        return None
    held = target.sources.reshape(-1, inner)
    first = held[:, lanes[0, 0]]
    expected = np.full(held.shape, EMPTY)
    expected[:, lanes[:, 0]] = np.where(
        first[:, None] == EMPTY, EMPTY, first[:, None] + outputs * np.arange(len(groups))
    )
    # A lane that is in use but in no group would be mapped along with the others.
    unread = np.bincount(source.places % inner, minlength=inner) > 0
    unread[lanes[:, 0]] = False
    if unread.any() or first.max() >= outputs or not np.array_equal(held, expected):
        return None
    narrow = [Tiling(x.slots, x.lanes * inner, x.size // inner) for x in (source, target)]
    return Places(places[0], first, *narrow)


def across_rows(weights: Matrix, source: Tiling, target: Tiling) -> SlotMap:
    """The map, on all blocks at once, for `weights` over elements numbered `row * features + feature`."""
    source_rows, target_rows = weights.shape[1] // source.features, weights.shape[0] // target.features
    flat_source, flat_target = source.flat(source_rows), target.flat(target_rows)

    # Every lane is written, so that the spare ones repeat real rows.
    lanes, features = np.divmod(np.arange(target.blocks(target_rows) * target.lanes * target.features), target.features)
    filled = Matrix.selection(lanes % target_rows * target.features + features, weights.shape[0]).after(weights)
    rows = target.flat_position(lanes, features)[filled.rows]
    columns = source.flat_position(*np.divmod(filled.columns, source.features))
    flat = Matrix.from_entries((flat_target.features, flat_source.features), rows, columns, filled.values)
    return SlotMap(flat.without_zeros(), flat_source, flat_target)
