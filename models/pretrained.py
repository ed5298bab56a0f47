"""The trained weights that ship with the project."""

from pathlib import Path

import torch
from torch import nn

from models.networks import NETWORKS


def weights_path(name: str) -> Path:
    return Path(__file__).parent / "weights" / f"{name}.pt"


def load(name: str) -> nn.Module:
    """The trained network `name`, in eval mode."""
    if name not in NETWORKS:
        raise ValueError(f"there is no model {name!r}: choose from {', '.join(NETWORKS)}")
    net = NETWORKS[name]()
    net.load_state_dict(torch.load(weights_path(name), weights_only=True))
    return net.eval()
