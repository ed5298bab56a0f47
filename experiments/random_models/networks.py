"""Seeded random networks, each with a distribution of inputs."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ACTIVATIONS = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.Softplus, nn.LeakyReLU, nn.Hardtanh, nn.Mish)
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "square": torch.square,
    "exp": lambda x: (x / 4).exp(),
    "log": lambda x: (x.square() + 0.1).log(),
    "sqrt": lambda x: (x.square() + 0.01).sqrt(),
    "reciprocal": lambda x: 1 / (x.square() + 1),
    "gate": lambda x: x * x.roll(1, -1).sigmoid(),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "softmax": lambda x: x.softmax(-1),
}
_DISTRIBUTIONS: dict[str, Callable[[tuple[int, ...]], Tensor]] = {
    "normal": torch.randn,
    "uniform": torch.rand,
    "shifted": lambda shape: 3 + 2 * torch.randn(shape),
    "log-normal": lambda shape: torch.randn(shape).exp(),
    "Student's t": lambda shape: torch.distributions.StudentT(5.0).sample(shape),
}


class Function(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return _FUNCTIONS[self.name](x)

    def extra_repr(self) -> str:
        return self.name


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.body(x))


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return x + super().forward(x, x, x, need_weights=False)[0]


@dataclass(frozen=True)
class Network:
    net: nn.Module
    shape: tuple[int, ...]
    distribution: str

    def draw(self, rows: int) -> Tensor:
        return _DISTRIBUTIONS[self.distribution]((rows, *self.shape))


def random_network(seed: int) -> Network:
    """Returns the same network for the same seed. It also seeds PyTorch, for the inputs that are drawn next."""
    torch.manual_seed(seed)
    chance = random.Random(seed)
    build = chance.choices([_perceptron, _convolutional, _attending], [8, 1, 1])[0]
    layers, shape = build(chance)
    return Network(nn.Sequential(*layers).eval(), shape, chance.choice(list(_DISTRIBUTIONS)))


def _perceptron(chance: random.Random) -> tuple[list[nn.Module], tuple[int, ...]]:
    widths = [chance.choice([4, 8, 16, 32]) for _ in range(chance.randint(2, 4))]
    layers: list[nn.Module] = []
    for inputs, width in pairwise(widths):
        layers += [nn.Linear(inputs, width), _nonlinearity(chance, width)]
        if chance.random() < 0.15:
            layers.append(Residual(nn.Linear(width, width), chance.choice(_ACTIVATIONS)()))
    if chance.random() < 0.8:
        layers.append(nn.Linear(widths[-1], chance.choice([1, 2, 10])))
        layers += [nn.Sigmoid()] * (chance.random() < 0.2)
    return layers, (widths[0],)


def _nonlinearity(chance: random.Random, width: int) -> nn.Module:
    kind = chance.random()
    if kind < 0.2:
        return chance.choice([nn.LayerNorm(width), nn.RMSNorm(width)])
    return Function(chance.choice(list(_FUNCTIONS))) if kind < 0.45 else chance.choice(_ACTIVATIONS)()


def _convolutional(chance: random.Random) -> tuple[list[nn.Module], tuple[int, ...]]:
    norm = chance.choice([nn.BatchNorm2d(2), nn.GroupNorm(1, 2), nn.Identity()])
    pool = chance.choice([nn.AvgPool2d, nn.AvgPool2d, nn.MaxPool2d])(2)
    return [nn.Conv2d(1, 2, 3), norm, chance.choice(_ACTIVATIONS)(), pool, nn.Flatten(), nn.Linear(8, 3)], (1, 6, 6)


def _attending(chance: random.Random) -> tuple[list[nn.Module], tuple[int, ...]]:
    norm = [nn.LayerNorm(4)] * (chance.random() < 0.5)
    return [SelfAttention(4, chance.choice([1, 2]), batch_first=True), *norm, nn.Flatten(), nn.Linear(12, 2)], (3, 4)
