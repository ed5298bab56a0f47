"""What the tests of the release share."""

from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import hemm_torch as hemm
from tests.support import assert_matches

RELEASE = "3b48997"
FIXTURES = Path(__file__).parent / "fixtures"


def record_of(name):
    """Gives what the release noted of a case, with the repeated rows of its calls written out."""
    record = hemm.load(FIXTURES / f"{name}.tensors", kind="tensors")
    calls = [_repeated((call["inputs"], call["expected"]), call["repeats"]) for call in record["calls"]]
    return {**record, "calls": calls}


def _repeated(tensors, times):
    return tree_map(lambda tensor: torch.cat([tensor] * times), tensors)


def assert_right(actual, expected, tolerance):
    """The tolerance is relative to the largest of all outputs, as the options of `convert` are."""
    peaks = [leaf.abs().max().item() for leaf in tree_leaves(expected)]
    assert_matches(actual, expected, tolerance * max(peaks) / min(peaks))
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (got - wanted).abs().max() <= tolerance * max(peaks)


def hybrid_net():
    """Gives the net of the hybrid case, with new random weights in the layers that the server runs."""
    return nn.Sequential(nn.Linear(6, 8), nn.Softplus(), nn.Linear(8, 3), nn.Softmax(-1)).eval()
