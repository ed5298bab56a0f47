"""One network's figures. It has a module of its own, which a spawned process can import."""

from functools import partial

import torch

import hemm_torch as hemm
from examples.mnist.inference import Costs
from examples.round_trip import round_trip
from experiments.cnns.networks import WORKS
from experiments.measurement import peak_memory_bytes, timed


@torch.no_grad()
def measure(name: str, encrypted: bool) -> dict[str, float]:
    net, calibration, image = WORKS[name]()
    model, seconds = timed(partial(hemm.convert, net, image, calibration=calibration))
    plan, costs, expected = model.plan, Costs(), net(image)
    figures = {"convert_seconds": seconds, "convert_bytes": peak_memory_bytes(), "key_bytes": plan.key_bytes}
    figures |= {"predicted_seconds": sum(step.seconds for step in plan.steps), "predicted_bytes": plan.peak_bytes or 0}
    result = round_trip(model, hemm.Client(model.spec), image, costs) if encrypted else model.emulate(image)
    figures["error"] = float((result - expected).abs().max() / expected.abs().max())
    figures["agreement"] = float((result.argmax(1) == expected.argmax(1)).double().mean())
    return figures | costs.as_metrics("run") | {"peak_bytes": peak_memory_bytes()}
