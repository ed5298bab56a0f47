"""The schema of linear maps. A model's own tensors keep their dtype, and each is stored only once."""

from itertools import pairwise

import torch

from hemm_torch.formats.arrays import INDICES, TENSOR, with_axes
from hemm_torch.formats.codec import BOOL, COUNT, FINITE, SIZE, TEXT, Codec, many, one_of, record, shared
from hemm_torch.formats.container import require
from hemm_torch.formats.v1.constants import MATRIX
from hemm_torch.ir.convolution import Convolution
from hemm_torch.ir.graph import maps_features
from hemm_torch.ir.weights import Composition, Dense, Grouped, Sparse

_SIZES = many(SIZE, least=1, most=4)
_WEIGHT = TENSOR.checked(lambda x: require(x.numel() and not x.is_complex() and x.isfinite().all(), "it is not finite"))
_NESTED = Codec(lambda value, writer: WEIGHTS.write(value, writer), lambda data, reader: WEIGHTS.read(data, reader))


def _check_convolution(layer: Convolution) -> None:
    image, kernel = torch.empty((1, *layer.source), device="meta"), layer.weight.to("meta", torch.float32)
    require(layer.convolved(image, kernel).shape[1:] == layer.target, "a convolution does not suit its shapes")


def _check_composition(layer: Composition) -> None:
    require(all(x.shape[0] == y.shape[1] for x, y in pairwise(layer.parts)), "the parts of a layer do not fit")


LISTED = shared(MATRIX)
WEIGHTS: Codec = shared(
    one_of(
        {
            "sparse": record(Sparse, listed=LISTED, name=TEXT),
            "dense": record(Dense, weight=with_axes(_WEIGHT, 2)),
            "convolution": record(
                Convolution,
                weight=_WEIGHT,
                source=_SIZES,
                target=_SIZES,
                stride=_SIZES,
                padding=many(COUNT, least=1, most=3),
                dilation=_SIZES,
                groups=SIZE.or_else(1),
                transposed=BOOL.or_else(False),
            ).checked(_check_convolution),
            "grouped": record(Grouped, weights=_NESTED, groups=with_axes(INDICES, 2), width=SIZE).checked(
                lambda x: require(maps_features(x.weights, x.groups, x.width, x.shape[0]), "its groups do not fit")
            ),
            "composition": record(Composition, parts=many(_NESTED, least=1), factor=FINITE).checked(_check_composition),
        }
    )
)
