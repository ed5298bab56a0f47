from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hemm_torch.core import EMPTY
from hemm_torch.layouts.image import Grid, Image

GAPS = st.sampled_from([Fraction(1, 4), Fraction(1, 3), Fraction(1, 2), Fraction(1), Fraction(2), Fraction(3)])


def in_order(shape, gaps):
    return Image(tuple((size, int(np.prod(shape[axis + 1 :]))) for axis, size in enumerate(shape)), tuple(gaps))


@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 7), GAPS), min_size=1, max_size=3), st.integers(0, 3))
def test_every_element_has_one_place(channels, axes, spare_bits):
    sizes, gaps = zip(*axes, strict=True)
    image = in_order((channels, *sizes), gaps)
    grid = Grid.around([image])
    sources = grid.tiling(image, grid.plane << spare_bits, 1).padded_sources
    assert sorted(sources[sources != EMPTY]) == list(range(channels * np.prod(sizes)))


def test_channels_fill_the_gaps_of_a_stride():
    image = in_order((4, 1, 2), [Fraction(2)] * 2)
    assert Grid.around([image]).tiling(image, 8, 1).sources.tolist() == [0, 2, 1, 3, 4, 6, 5, 7]


def test_each_ciphertext_of_a_large_image_covers_the_whole_picture():
    image = in_order((1, 4, 4), [Fraction(1, 2)] * 2)
    tiles = Grid.around([image]).tiling(image, 4, 1).sources.reshape(4, 4)
    assert tiles.tolist() == [[0, 2, 8, 10], [1, 3, 9, 11], [4, 6, 12, 14], [5, 7, 13, 15]]
