"""What the peers compute on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models import CNN

RING_DEGREE = 65536
"""That of every bootstrap."""


def untrained(name: str, batch_size: int) -> tuple[nn.Module, Sequence[Tensor]]:
    """Returns a network and its batches. Small values suit the peers' small moduli, and times do not depend on them."""
    torch.manual_seed(0)
    net, shape = {"cnn": (CNN(), (1, 28, 28)), "linear": (nn.Linear(768, 768), (768,))}[name]
    return net.eval(), torch.rand(6, batch_size, *shape).unbind()


def random_slots(rows: int, slots: int = RING_DEGREE // 2, calls: int = 3) -> Sequence[Tensor]:
    """Returns batches of values that are uniform in [−1, 1], for a bootstrap to give back unchanged."""
    generator = torch.Generator().manual_seed(0)
    return (2 * torch.rand(calls, rows, slots, dtype=torch.float64, generator=generator) - 1).unbind()
