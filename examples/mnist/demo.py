"""The demo, from a trained network to a logged run."""

import torch
from torch import Tensor, nn

import hemm_torch as hemm
import models
from examples.mnist.image_file import load_digit
from examples.mnist.inference import LARGEST_CHUNK, Costs, classify, encrypted_model_bytes
from examples.mnist.inputs import bundled_inputs, full_test_set_inputs
from examples.mnist.options import Options
from examples.mnist.picture import Exhibit, save_picture
from examples.tracking import log_results, tracked
from models.digits import Digits, agreement

DIGITS_IN_PICTURE = 8


def run_demo(options: Options) -> None:
    own_digit = load_digit(options.image) if options.image else None
    with tracked("mnist", options.output, f"{options.model} on {options.backend}") as store:
        _demonstrate(options, own_digit)
    print(f"Logged:  mlflow ui --backend-store-uri {store}")


@torch.no_grad()
def _demonstrate(options: Options, own_digit: Tensor | None) -> None:
    net = models.load(options.model)
    digits, calibration = (
        full_test_set_inputs(options.data) if options.full_test_set else bundled_inputs(options.batch_size)
    )
    shown = digits.images if own_digit is None else torch.cat([own_digit, digits.images])
    first_digit = shown[:1].clone()
    chunk_size = min(options.batch_size, len(digits), LARGEST_CHUNK)

    label = "encrypted" if options.encrypted else "simulated, NOT ENCRYPTED"
    print(f"Converting {options.model} for the {options.backend} backend ({label})\n", flush=True)
    setup = Costs()
    with setup.timing("convert"):
        model = hemm.convert(
            net,
            first_digit,
            calibration=calibration,
            batch_sizes=sorted({1, chunk_size}),
            backend=options.backend,
            encrypt_weights=options.encrypt_weights,
        )
    with setup.timing("keygen"):
        client = hemm.Client(model.spec, insecure=not options.encrypted)
    setup.nbytes["keys"] = client.public_keys.nbytes
    if options.encrypt_weights:
        with setup.timing("encrypt_weights"):
            model = model.encrypt_weights(client.public_keys)
        setup.nbytes["model"] = encrypted_model_bytes(model, client.public_keys)
    print(f"{model.plan}\n\nSet-up\n  {setup}")
    metrics = setup.as_metrics("setup")

    print(f"\n{options.image or 'One digit'} ({label})", flush=True)
    metrics |= _classify_one(net, model, client, first_digit)
    print(f"\nA batch of {len(digits):,} ({label})", flush=True)
    metrics |= _classify_batch(net, model, client, digits, chunk_size)

    picture = options.output / "mnist.png"
    exhibits = [_exhibit(net, model, client, image) for image in shown[:DIGITS_IN_PICTURE].split(1)]
    save_picture(exhibits, picture, encrypted=options.encrypted)
    print(f"\nPicture: {picture}")

    logged_options = ("model", "backend", "encrypted", "encrypt_weights", "full_test_set")
    parameters = {name: getattr(options, name) for name in logged_options}
    parameters |= {"digits": len(digits), "batch_size": chunk_size, "threads": torch.get_num_threads()}
    # The picture shows its digits in the clear, so it is logged only if all of them are MNIST's public ones.
    log_results(parameters=parameters, metrics=metrics, artifacts=[] if options.image else [picture])


def _classify_one(net: nn.Module, model: hemm.EncryptedModel, client: hemm.Client, image: Tensor) -> dict[str, float]:
    logits, costs = classify(model, client, image)
    print(f"  prediction: {int(logits.argmax())} (PyTorch: {int(net(image).argmax())})\n  {costs}")
    return costs.as_metrics("one")


def _classify_batch(
    net: nn.Module, model: hemm.EncryptedModel, client: hemm.Client, digits: Digits, chunk_size: int
) -> dict[str, float]:
    logits, costs = classify(model, client, digits.images, chunk_size)
    expected = net(digits.images)
    accuracy = agreement(logits.argmax(1), digits.labels)
    pytorch_accuracy = agreement(expected.argmax(1), digits.labels)
    same_class = agreement(logits.argmax(1), expected.argmax(1))
    seconds_per_digit = sum(costs.seconds.values()) / len(digits)
    print(f"  accuracy: {accuracy:.2%} (PyTorch: {pytorch_accuracy:.2%}); same class as PyTorch: {same_class:.2%}")
    print(f"  largest error: {(logits - expected).abs().max():.2g}, in logits of up to {expected.abs().max():.3g}")
    print(f"  {costs}\n  {seconds_per_digit * 1e3:,.3f} ms a digit, all told")
    # The error stays out of the log: it is a sample of the decryption noise.
    return costs.as_metrics("batch") | {
        "batch/accuracy": accuracy,
        "batch/pytorch_accuracy": pytorch_accuracy,
        "batch/agreement": same_class,
        "batch/seconds_per_digit": seconds_per_digit,
    }


def _exhibit(net: nn.Module, model: hemm.EncryptedModel, client: hemm.Client, image: Tensor) -> Exhibit:
    """Classify a digit alone, since in a batch no ciphertext belongs to any one digit."""
    request = client.encrypt(image)
    logits = client.decrypt(model(request))
    return Exhibit(image, request.ciphertext_bytes(0), int(logits.argmax()), int(net(image).argmax()))
