"""Orion on a network."""

from time import perf_counter
from typing import Any

import orion
import orion.nn
import torch
from torch import nn

from experiments.harness.work import Trial, round_trip
from experiments.works.peers.inputs import untrained
from models import CNN

RING = {"LogN": 13, "H": 8192, "RingType": "ConjugateInvariant"}
MODULI = {
    "cnn": {"LogQ": [29, 26, 26, 26, 26, 26], "LogP": [29, 29], "LogScale": 26},
    "linear": {"LogQ": [40, 30], "LogP": [45], "LogScale": 30},
}
SETTINGS = {
    "backend": "lattigo",
    "embedding_method": "hybrid",
    "fuse_modules": True,
    "margin": 2,
    "io_mode": "none",
    "debug": False,
}


class OrionCNN(orion.nn.Module):  # type: ignore[misc]
    def __init__(self, net: CNN) -> None:
        super().__init__()
        self.conv = orion.nn.Conv2d(1, 4, kernel_size=7, stride=3)
        self.conv_square = orion.nn.Quad()
        self.flatten = orion.nn.Flatten()
        self.hidden = orion.nn.Linear(256, 64)
        self.hidden_square = orion.nn.Quad()
        self.output = orion.nn.Linear(64, 10)
        self.load_state_dict(net.state_dict())

    def forward(self, images: Any) -> Any:
        features = self.flatten(self.conv_square(self.conv(images)))
        return self.output(self.hidden_square(self.hidden(features)))


class OrionLinear(orion.nn.Module):  # type: ignore[misc]
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.linear = orion.nn.Linear(768, 768)
        self.linear.load_state_dict(net.state_dict())

    def forward(self, rows: Any) -> Any:
        return self.linear(rows)


@torch.no_grad()
def prepare(name: str, batch_size: int) -> Trial:
    net, batches = untrained(name, batch_size)
    orion.init_scheme({"ckks_params": RING | MODULI[name], "orion": SETTINGS})
    twin = OrionCNN(net) if isinstance(net, CNN) else OrionLinear(net)
    twin.eval()
    output_count = net(batches[0]).numel()

    start = perf_counter()
    orion.fit(twin, batches[0])
    input_level = orion.compile(twin)
    setup_seconds = perf_counter() - start

    twin.he()
    call = round_trip(
        lambda batch: orion.encrypt(orion.encode(batch, input_level)),
        twin,
        lambda response: orion.decode(orion.decrypt(response)).flatten()[:output_count],
    )
    return Trial(call, net, batches, setup_seconds)
