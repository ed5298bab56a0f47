"""What the peers compute.

Their weights are untrained: small values suit the peers' small moduli, and server times do not depend on the values.
hemm_torch runs the trained cnn, and pays for its wider ranges.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models import CNN

CALLS = 4


def workload(name: str, batch_size: int) -> tuple[nn.Module, Sequence[Tensor]]:
    """The network, and the batches to run."""
    torch.manual_seed(0)
    net, shape = {"cnn": (CNN(), (1, 28, 28)), "linear": (nn.Linear(768, 768), (768,))}[name]
    return net.eval(), torch.rand(CALLS, batch_size, *shape).unbind()
