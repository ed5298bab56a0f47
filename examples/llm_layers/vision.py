"""A vision transformer runs from an encrypted image to encrypted logits, with no help from the client."""

from pathlib import Path

import torch

import hemm_torch as hemm
import models
from examples.mnist.inference import Costs, classify
from examples.mnist.inputs import BUNDLED_DIGITS_TO_CLASSIFY, bundled_inputs, full_test_set_inputs
from examples.tracking import log_results, tracked
from models.digits import agreement


def classify_digits(count: int, data: Path | None, output: Path) -> None:
    with tracked("llm_layers", output, "vit") as store:
        _classify(count, data)
    print(f"Logged: mlflow ui --backend-store-uri {store}")


@torch.no_grad()
def _classify(count: int, data: Path | None) -> None:
    net = models.load("vit")
    digits, calibration = bundled_inputs(BUNDLED_DIGITS_TO_CLASSIFY) if data is None else full_test_set_inputs(data)
    images, expected = digits.images[:count], net(digits.images)

    print("Converting the vision transformer", flush=True)
    setup = Costs()
    with setup.timing("convert"):
        model = hemm.convert(net, images, calibration=calibration)
    print(f"{model.plan}\n\nEmulating {len(digits):,} digits, NOT ENCRYPTED", flush=True)
    emulated = torch.cat([model.emulate(chunk) for chunk in digits.images.split(256)]).argmax(1)
    same_emulated = agreement(emulated, expected.argmax(1))
    print(f"  same class as PyTorch: {same_emulated:.2%}; accuracy: {agreement(emulated, digits.labels):.2%}")

    print(f"Making keys, and classifying {len(images)} encrypted digit(s)", flush=True)
    with setup.timing("keygen"):
        client = hemm.Client(model.spec)
    setup.nbytes["keys"] = model.plan.key_bytes
    logits, costs = classify(model, client, images, len(images))
    expected = expected[:count]
    same = int((logits.argmax(1) == expected.argmax(1)).sum())
    print(f"  encrypted: {logits.argmax(1).tolist()}\n  PyTorch:   {expected.argmax(1).tolist()}")
    print(f"  largest error: {(logits - expected).abs().max():.2g}, in logits of up to {expected.abs().max():.3g}")
    print(f"  {setup}\n  {costs}")

    # The error stays out of the log: it is a sample of the decryption noise.
    metrics = setup.as_metrics("setup") | costs.as_metrics("run")
    metrics |= {"emulated_agreement": same_emulated, "same_classes": same}
    parameters = {"example": "vit", "digits": len(images)}
    log_results(parameters=parameters, metrics=metrics)
