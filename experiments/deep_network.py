"""Runs an MNIST network that needs bootstrapping, converted with no option but its calibration digits."""

import torch

import hemm_torch as hemm
import models
from examples.mnist.inference import Costs, classify
from examples.mnist.inputs import BUNDLED_DIGITS_TO_CLASSIFY, bundled_inputs
from examples.mnist.options import positive
from experiments.command import new_parser, record
from experiments.measurement import peak_memory_bytes, precision_bits
from experiments.tables import markdown
from experiments.units import duration, precision, size
from models.digits import agreement


@torch.no_grad()
def main() -> None:
    parser = new_parser("deep_network", __doc__)
    parser.add_argument("--model", choices=("deep-mlp", "pooling-cnn"), default="deep-mlp", help="default: deep-mlp")
    parser.add_argument("--digits", type=positive, default=32, metavar="N", help="encrypted at once (default: 32)")
    arguments = parser.parse_args()
    net, (digits, calibration) = models.load(arguments.model), bundled_inputs(BUNDLED_DIGITS_TO_CLASSIFY)
    images, setup = digits.images[: arguments.digits], Costs()

    with setup.timing("convert"):
        model = hemm.convert(net, images, calibration=calibration)
    print(model.plan, flush=True)
    with setup.timing("keygen"):
        client = hemm.Client(model.spec)
    logits, costs = classify(model, client, images, len(images))

    plan, peak = model.plan, peak_memory_bytes()
    same_class = agreement(logits.argmax(1), net(images).argmax(1))
    error = float((logits - net(images)).abs().max() / net(images).abs().max())
    row = {
        "Network": f"`{arguments.model}`, {len(images)} digits",
        "Bootstraps": str(sum(step.bootstraps for step in plan.steps)),
        "Same class": f"{same_class:.0%}",
        "Error": f"{error:.1%}",
        "Noise": precision(precision_bits(logits, model(images))),
        "Server": f"{duration(costs.seconds['server'])} (predicted {duration(sum(x.seconds for x in plan.steps))})",
        "Client": duration(costs.seconds["encrypt"] + costs.seconds["decrypt"]),
        "Request": size(costs.nbytes["request"]),
        "Response": size(costs.nbytes["response"]),
        "Public keys": size(plan.key_bytes),
        "Set-up": duration(sum(setup.seconds.values())),
        "Peak memory": f"{size(peak)} (predicted {size(plan.peak_bytes)})",
    }
    print(markdown([row]))
    metrics = setup.as_metrics("setup") | costs.as_metrics("run") | {"agreement": same_class, "peak_bytes": peak}
    record("deep_network", arguments.output, {arguments.model: metrics}, {"digits": len(images)})


if __name__ == "__main__":
    main()
