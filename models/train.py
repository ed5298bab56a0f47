"""Train an example network on MNIST: `python -m models.train cnn --data DIR`."""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.digits import Digits, agreement, bundled_digits, torchvision_digits
from models.networks import NETWORKS
from models.pretrained import weights_path
from models.range_penalty import RangePenalty

BATCH_SIZE = 128


class Recipe(NamedTuple):
    weight_decay: float
    """Small weights keep activations moderate, which saves modulus bits and polynomial degree under encryption."""
    epochs: int = 12
    peak_learning_rate: float = 5e-3
    stored_as: torch.dtype = torch.float32


RECIPES = {
    "cnn": Recipe(0.1),
    "deep-mlp": Recipe(0.01, peak_learning_rate=5e-4, stored_as=torch.float16),
    "linear": Recipe(0.02),
    "mlp": Recipe(0.5),
    "pooling-cnn": Recipe(0.01, epochs=6),
    "vit": Recipe(0.02, epochs=16),
}


def without(digits: Digits, held_out: Digits) -> Digits:
    """`digits`, less those that have the pixels of one in `held_out`."""
    unwanted = {image.tobytes() for image in held_out.images.numpy()}
    return digits[torch.tensor([image.tobytes() not in unwanted for image in digits.images.numpy()])]


def shift_randomly(images: Tensor) -> Tensor:
    """Move a batch by up to a pixel each way, since a user's own digit is never centred exactly."""
    top, left = torch.randint(3, (2,)).tolist()
    return F.pad(images, (1, 1, 1, 1))[..., top : top + 28, left : left + 28]


def train(net: nn.Module, digits: Digits, epochs: int, recipe: Recipe) -> None:
    steps_per_epoch = math.ceil(len(digits) / BATCH_SIZE)
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=recipe.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, recipe.peak_learning_rate, epochs * steps_per_epoch)
    penalty = RangePenalty(net)
    for epoch in range(1, epochs + 1):
        total_loss = 0.0
        for rows in torch.randperm(len(digits)).split(BATCH_SIZE):
            batch = digits[rows]
            loss = F.cross_entropy(net(shift_randomly(batch.images)), batch.labels) + penalty.collect()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total_loss += loss.item()
        print(f"epoch {epoch:2}: loss {total_loss / steps_per_epoch:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.train", description="Train an example network on MNIST.")
    parser.add_argument("model", choices=NETWORKS)
    parser.add_argument("--data", type=Path, default=Path("data"), metavar="DIR", help="torchvision's MNIST folder")
    parser.add_argument("--epochs", type=int, help="by default as many as the shipped weights had")
    parser.add_argument("--output", type=Path, metavar="FILE", help="by default, replaces the shipped weights")
    options = parser.parse_args()

    # The demo classifies the bundled digits, and they all come from the training set.
    digits = without(torchvision_digits(options.data, train=True), bundled_digits())
    print(f"Training on {len(digits):,} digits")
    torch.manual_seed(0)
    net, recipe = NETWORKS[options.model](), RECIPES[options.model]
    train(net, digits, options.epochs or recipe.epochs, recipe)
    weights = {name: tensor.to(recipe.stored_as) for name, tensor in net.state_dict().items()}
    net.load_state_dict(weights)

    test = torchvision_digits(options.data, train=False)
    print(f"Test accuracy: {agreement(net.eval()(test.images).argmax(1), test.labels):.2%}")
    torch.save(weights, options.output or weights_path(options.model))


if __name__ == "__main__":
    main()
