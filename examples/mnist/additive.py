"""Classify encrypted MNIST digits with a quantized linear classifier, under an additive scheme."""

import argparse
import sys
from pathlib import Path

import torch

import hemm_torch as hemm
import models
from examples.mnist.inference import Costs, classify
from examples.mnist.inputs import bundled_inputs
from examples.mnist.options import positive
from examples.tracking import log_results, tracked
from models.digits import agreement

DEFAULT_DIGITS = {"elgamal": 200, "paillier": 2}  # a Paillier encryption takes milliseconds for each pixel
DIGITS_AT_ONCE = 100


def run_demo(options: argparse.Namespace) -> None:
    with tracked("mnist-additive", options.output, options.scheme) as store:
        _demonstrate(options)
    print(f"\nLogged:  mlflow ui --backend-store-uri {store}")


@torch.no_grad()
def _demonstrate(options: argparse.Namespace) -> None:
    net, setup = models.load("linear"), Costs()
    digits, calibration = bundled_inputs(options.digits or DEFAULT_DIGITS[options.scheme])
    with setup.timing("convert"):
        # Pixels never leave [0, 1], so no margin is needed, and 8 bits hold them exactly.
        model = hemm.convert(
            net,
            digits.images[:1],
            calibration=calibration,
            margin=0,
            scheme=options.scheme,
            curve=options.curve,
            bits=options.bits,
        )
    with setup.timing("keygen"):
        client = hemm.Client(model.spec)
    setup.nbytes["keys"] = client.public_keys.nbytes
    print(f"{model.plan}\n\nSet-up\n  {setup}\n\n{len(digits):,} encrypted digits", flush=True)

    logits, costs = classify(model, client, digits.images, DIGITS_AT_ONCE)
    classes, float_classes = logits.argmax(1), net(digits.images).argmax(1)
    scores = {
        "accuracy": agreement(classes, digits.labels),
        "pytorch_accuracy": agreement(float_classes, digits.labels),
        "agreement": agreement(classes, float_classes),
        "exact_logits": agreement(logits, model.emulate(digits.images)),
    }
    print(
        "  accuracy: {accuracy:.2%} (PyTorch, in floats: {pytorch_accuracy:.2%}); same class: {agreement:.2%}\n"
        "  logits equal to those of the quantized model in the clear: {exact_logits:.2%}".format(**scores)
    )
    print(f"  {costs}")

    parameters = {"parameters": model.plan.parameters, "bits": options.bits, "digits": len(digits)}
    metrics = setup.as_metrics("setup") | costs.as_metrics("batch") | scores
    log_results(parameters=parameters, metrics=metrics)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.mnist.additive", description=__doc__)
    add = parser.add_argument
    add("--scheme", choices=DEFAULT_DIGITS, default="elgamal", help="default: elgamal")
    add("--curve", choices=("ristretto255", "p256"), help="for elgamal (default: ristretto255)")
    add("--bits", type=positive, default=8, metavar="N", help="of the pixels and the weights (default: 8)")
    add("--digits", type=positive, metavar="N", help="how many to classify (default: 200; 2 for paillier)")
    add("--output", type=Path, default=Path("outputs"), metavar="DIR", help="for the results (default: outputs)")
    try:
        run_demo(parser.parse_args())
    except (hemm.HemmError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
