"""The MNIST networks, a lone linear layer, and a feed-forward block."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import hemm_torch as hemm
import models
from examples.mnist.inference import encrypted_model_bytes
from examples.mnist.inputs import BUNDLED_DIGITS_TO_CLASSIFY, bundled_inputs, full_test_set_inputs
from experiments.harness.work import APPROXIMATED_BITS, PROMISED_BITS, Trial, Work, timed
from experiments.works.conversion import Conversion

WIDTH, HIDDEN = 768, 3072


def _calls(batch_size: int) -> int:
    return 32 if batch_size == 1 else 4


@dataclass(frozen=True)
class Mnist(Work):
    """A trained network on the bundled digits, or on all 10,000 test digits in the folder `data`."""

    network: str
    batch_size: int = 1
    calls: int | None = None
    options: tuple[tuple[str, Any], ...] = ()
    """Those of `convert`."""
    data: Path | None = None

    def converted_with(self, **options: Any) -> "Mnist":
        return replace(self, options=(*self.options, *options.items()))

    @property
    def labels(self) -> dict[str, str]:
        name, options = self.network + "-test-set" * bool(self.data), ", ".join(f"{x}={y}" for x, y in self.options)
        return {"Library": "hemm", "Work": name, "Batch": str(self.batch_size)} | (
            {"Options": options} if options else {}
        )

    @property
    def least_bits(self) -> int:
        return PROMISED_BITS if self.network == "cnn" else APPROXIMATED_BITS

    def prepare(self) -> Trial:
        net, (images, calibration) = models.load(self.network), self._images()
        batches, options = images.split(self.batch_size), dict(self.options)
        conversion = Conversion.of(net, batches[0], calibration=calibration, **options)
        if not options.get("encrypt_weights"):
            return conversion.trial(net, batches)
        client, making = timed(hemm.Client, conversion.model.spec)
        hidden, seconds = timed(conversion.model.encrypt_weights, client.public_keys)
        trial = Conversion(hidden, conversion.seconds + making).trial(net, batches, client=client)
        notes = {"model_bytes": encrypted_model_bytes(hidden, client.public_keys), "model_encryption_seconds": seconds}
        return replace(trial, notes={**conversion.notes, **notes})

    def _images(self) -> tuple[Tensor, Tensor]:
        """Returns the images to run, and those to calibrate on."""
        count = self.batch_size * (self.calls or _calls(self.batch_size))
        digits, calibration = full_test_set_inputs(self.data) if self.data else bundled_inputs(count)
        # The calibration's own digits fill a long run through polynomials, which one outlier would end.
        if count > BUNDLED_DIGITS_TO_CLASSIFY and self.network != "cnn" and not self.data:
            return calibration[torch.arange(count) % len(calibration)], calibration
        return digits.images, calibration


@dataclass(frozen=True)
class Linear(Work):
    """`nn.Linear(768, 768)` on that many rows."""

    batch_size: int = 1

    @property
    def labels(self) -> dict[str, str]:
        return {"Library": "hemm", "Work": "linear", "Batch": str(self.batch_size)}

    def prepare(self) -> Trial:
        torch.manual_seed(0)
        net, batches = nn.Linear(WIDTH, WIDTH), torch.rand(_calls(self.batch_size), self.batch_size, WIDTH).unbind()
        return Conversion.of(net, batches[0], calibration=torch.rand(64, WIDTH)).trial(net, batches)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.down(self.up(x).square()))


@dataclass(frozen=True)
class FeedForward(Work):
    """`x + down(up(x)²)` on 128 rows. Its `part` is "block", or else "up" or "down" for that product alone."""

    part: str = "block"

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": f"feed-forward {self.part}"}

    def prepare(self) -> Trial:
        torch.manual_seed(0)
        block, batches = _Block().eval(), torch.randn(4, 128, HIDDEN if self.part == "down" else WIDTH)
        net = getattr(block, self.part, block)
        return Conversion.of(net, batches[0], calibration=batches.flatten(0, 1)).trial(net, batches.unbind())
