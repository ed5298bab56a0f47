"""Measure Q·Kᵀ, from the layout that projections write to the one that a softmax reads. Arguments: H T D RESULT."""

import sys
from pathlib import Path

import torch
from torch import Tensor

from experiments.measurement import measure
from experiments.pipelines import Conversion, checked
from hemm_torch.layouts.tiling import Tiling

CALLS = 4


def scores(queries: Tensor, keys: Tensor) -> Tensor:
    return queries @ keys.mT


def converted(queries: Tensor, keys: Tensor) -> Conversion:
    # Left to itself, the planner would have the client lay out a cheaper product, which no projection could feed.
    conversion = Conversion.of(scores, (queries, keys), algorithm="attention", batch_dim=None, backend="native")
    layout = conversion.model.spec.packings[0].layouts[0]
    if not isinstance(layout, Tiling) or layout.size >= 2 * queries.numel():
        sys.exit("The queries do not lie as a projection writes them.")
    return conversion


def main(heads: str, tokens: str, head_size: str, result: str) -> None:
    torch.manual_seed(0)
    queries, keys = torch.randn(2, int(heads), int(tokens), int(head_size))
    run = measure(converted(queries, keys).with_keys(), lambda operands: scores(*operands), [(queries, keys)] * CALLS)
    checked("Q·Kᵀ", run).save(Path(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
