"""Ordinary PyTorch classifiers of MNIST digits: (B, 1, 28, 28) pixels in [0, 1] to (B, 10) logits."""

import torch
from torch import Tensor, nn


class CNN(nn.Module):
    """Squares are its only non-linearity, so encrypted inference approximates nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 4, kernel_size=7, stride=3)
        self.hidden = nn.Linear(256, 64)
        self.output = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.conv(images).square().flatten(1)
        logits: Tensor = self.output(self.hidden(features).square())
        return logits


class MLP(nn.Module):
    """Its ReLU becomes a calibrated polynomial under encryption."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(784, 128)
        self.output = nn.Linear(128, 10)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.output(torch.relu(self.hidden(images.flatten(1))))
        return logits


class LinearClassifier(nn.Module):
    """One linear layer, which is all that the additive schemes run."""

    def __init__(self) -> None:
        super().__init__()
        self.output = nn.Linear(784, 10)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.output(images.flatten(1))
        return logits


class VisionTransformer(nn.Module):
    """One whole encoder layer, with softmax, layer norm and GELU, on 16 patches of 7 × 7 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Linear(49, 32)
        self.positions = nn.Parameter(torch.randn(16, 32))
        self.encoder = nn.TransformerEncoderLayer(
            32, nhead=4, dim_feedforward=64, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.output = nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, 7, 7).unfold(3, 7, 7).reshape(-1, 16, 49)
        tokens = self.embedding(patches) + self.positions
        logits: Tensor = self.output(self.encoder(tokens).mean(1))
        return logits


class PoolingCNN(nn.Sequential):
    """The textbook network: convolutions, ReLUs and max pooling, with no regard for encryption."""

    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(1, 4, kernel_size=5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 12, kernel_size=5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(192, 10)),
        )


class DeepMLP(nn.Sequential):
    """Fifty hidden layers of width 64, each with a ReLU, and neither normalization nor shortcuts."""

    def __init__(self) -> None:
        layers = [nn.Linear(784, 64), *(nn.Linear(64, 64) for _ in range(49))]
        super().__init__(nn.Flatten(), *(x for layer in layers for x in (layer, nn.ReLU())), nn.Linear(64, 10))
        # As relu(x) - relu(-x) = x, mirrored weights start it off as a linear map, which trains at any depth.
        with torch.no_grad():
            for layer in layers:
                is_first = layer is layers[0]
                half = nn.init.orthogonal_(torch.empty(32, 784 if is_first else 32))
                half = half if is_first else torch.cat([half, -half], 1)
                layer.weight.copy_(torch.cat([half, -half]))
                layer.bias.zero_()


NETWORKS: dict[str, type[nn.Module]] = {
    "cnn": CNN,
    "deep-mlp": DeepMLP,
    "linear": LinearClassifier,
    "mlp": MLP,
    "pooling-cnn": PoolingCNN,
    "vit": VisionTransformer,
}
