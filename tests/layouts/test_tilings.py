"""Rows come back from their slots, and the diagonals of a map between two tilings compute that map."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hemm_torch.core.sparse import EMPTY
from hemm_torch.layouts.conversion import Places, conversion_matrix
from hemm_torch.layouts.diagonals import Diagonals
from hemm_torch.layouts.tiling import Tiling
from hemm_torch.layouts.window import Window
from tests.ir.test_weights import convolutions

SLOTS = 64
LANES = st.sampled_from([1, 2, 8])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64).numpy()


def tiling_for(data, features, lanes):
    """Either the features in order, or shuffled among some empty places."""
    gaps = data.draw(st.none() | st.integers(0, 5))
    sources = gaps is not None and np.r_[np.arange(features), [EMPTY] * gaps].astype(np.int64)
    return Tiling(SLOTS, lanes, features, None if gaps is None else sources[torch.randperm(len(sources)).numpy()])


def by_diagonals(matrix, source, target, rows):
    """Applies a map from places to places as the server does: by rotations, products and folds."""
    diagonals, x = Diagonals(source, target), source.pack(rows)
    numbers, y = diagonals.occupied(matrix), np.zeros((target.tiles, SLOTS))
    periods = diagonals.reader(matrix, numbers, np.zeros_like(numbers))(0, len(numbers))
    for period, written, offset, read in zip(periods, *diagonals.parts(numbers), strict=True):
        y[written] += np.resize(period, source.width).repeat(source.lanes) * np.roll(x[read], -offset * source.lanes)
    return sum(np.roll(y, -step * source.lanes, 1) for step in range(0, source.period, target.period))


@given(st.data(), st.integers(1, 100), LANES, st.integers(1, 20))
def test_rows_come_back_from_their_slots(data, features, lanes, count):
    tiling, rows = tiling_for(data, features, lanes), randn(count, features)
    slots = tiling.pack(rows)
    assert slots.shape == (tiling.blocks(count) * tiling.tiles, SLOTS)
    assert set(slots.ravel()) <= {0, *rows.ravel()}
    np.testing.assert_array_equal(tiling.unpack(slots, count), rows)


@given(st.data(), st.integers(1, 100), LANES)
def test_a_conversion_gives_the_other_tiling(data, features, lanes):
    source, target = (tiling_for(data, features, lanes) for _ in range(2))
    rows = randn(lanes, features)
    converted = by_diagonals(conversion_matrix(source, target), source, target, rows)
    np.testing.assert_allclose(converted, target.pack(rows), atol=1e-12)


@given(st.data(), convolutions(), LANES)
def test_the_diagonals_of_a_convolution_need_no_list_of_its_entries(data, case, lanes):
    layer, expected = case
    target, source = (tiling_for(data, features, lanes) for features in layer.shape)
    places, rows = Places(source.places, target.sources, source, target), randn(lanes, source.features)
    implicit, listed = places.of_implicit(layer.implicit), places.of(layer.matrix)
    np.testing.assert_array_equal(*map(Diagonals(source, target).occupied, (implicit, listed)))
    np.testing.assert_allclose(by_diagonals(implicit, source, target, rows), target.pack(expected(rows)), atol=1e-10)


@given(st.tuples(*[st.integers(1, 4)] * 3), st.permutations(range(3)), st.booleans())
def test_a_window_takes_a_view_and_puts_it_back(shape, order, joins_rows):
    index = np.arange(np.prod(shape)).reshape(shape).transpose(order)
    window, rows = Window.of(index, index.size, joins_rows=joins_rows), randn(2, index.size)
    matrices = window.take(rows)
    assert matrices.shape == window.shape(2)
    np.testing.assert_array_equal(matrices.ravel(), rows[:, index].ravel())
    np.testing.assert_array_equal(window.put(matrices), rows)


def test_an_index_that_is_no_view_has_no_window():
    assert Window.of(np.array([[[0, 1], [3, 2]]]), 4, joins_rows=False) is None
