"""Real CNNs, each with images to calibrate on and another to try."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.vision.command import pretrained
from examples.vision.photos import calibration_crops, load_photo, sample_photo
from experiments.harness.work import APPROXIMATED_BITS, Call, Trial, Work, timed
from experiments.works.conversion import Conversion


class _Network(NamedTuple):
    net: nn.Module
    calibration: Tensor
    image: Tensor
    """A batch of one that is not among the calibration."""


def _unit(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(*_unit(inputs, outputs, 3, stride), nn.ReLU(), *_unit(outputs, outputs))
        self.skip = nn.Sequential(*_unit(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def resnet20() -> nn.Module:
    blocks = [Residual(*widths) for widths in pairwise([16] * 4 + [32] * 3 + [64] * 3)]
    return nn.Sequential(*_unit(3, 16), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class UNet(nn.Module):
    """Gives two logits for each pixel. Every level halves the image and doubles the channels."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(*_unit(inputs, outputs), nn.ReLU(), *_unit(outputs, outputs), nn.ReLU())

        self.down = nn.ModuleList(twice(*pair) for pair in pairwise((3, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(widths[::-1]))
        self.merge = nn.ModuleList(twice(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped: list[Tensor] = []
        for block in self.down:
            skipped.append(x := block(F.max_pool2d(x, 2) if skipped else x))
        for up, merge, skip in zip(self.up, self.merge, skipped[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        logits: Tensor = self.head(x)
        return logits


def _on_photos(make: Callable[[], nn.Module], size: int = 224, *, trained: bool = True) -> _Network:
    torch.manual_seed(0)
    net, crops = make(), calibration_crops(size=size)
    if not trained:
        torch.optim.swa_utils.update_bn([crops], net)
    return _Network(net.eval(), crops, load_photo(sample_photo(), size))


def _from_timm(name: str) -> Callable[[], _Network]:
    return partial(_on_photos, partial(timm.create_model, f"hf_hub:timm/{name}", pretrained=True))


NETWORKS: dict[str, Callable[[], _Network]] = {
    "resnet20": partial(_on_photos, resnet20, 32, trained=False),
    "resnet18": partial(_on_photos, pretrained),
    "resnet50": _from_timm("resnet50.a1_in1k"),
    "mobilenetv3": _from_timm("mobilenetv3_large_100.ra_in1k"),
    "efficientnet-b0": _from_timm("efficientnet_b0.ra_in1k"),
    "unet": partial(_on_photos, UNet, 128, trained=False),
}


@dataclass(frozen=True)
class Cnn(Work):
    """One of the `NETWORKS` on one photo, converted with no option but its calibration."""

    network: str
    encrypted: bool = True
    """Otherwise its plan is emulated, which shows its error and not its speed."""
    device: str = "cpu"
    calls: int = 1

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": self.network + ", emulated" * (not self.encrypted)}

    @property
    def least_bits(self) -> int:
        return APPROXIMATED_BITS

    def prepare(self) -> Trial:
        net, calibration, image = NETWORKS[self.network]()
        conversion = Conversion.of(net, image, calibration=calibration)
        model, batches = conversion.model.to(self.device), [image] * self.calls
        if self.encrypted:
            return conversion.trial(net, batches)
        notes, key_bytes = conversion.notes, model.plan.key_bytes
        return Trial(
            lambda x: Call(*timed(model.emulate, x)), net, batches, conversion.seconds, lambda: key_bytes, notes
        )
