"""Have a server classify encrypted digits. This side has the secret key, and no weights."""

import argparse
import os
import sys
from pathlib import Path
from time import perf_counter

import hemm_torch as hemm
from examples.mnist.image_file import load_digit
from examples.mnist.inputs import bundled_inputs
from examples.mnist.options import positive
from examples.pictures import UnusableImageError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.mnist.client", description=__doc__)
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="default: http://127.0.0.1:8000")
    add("--digits", type=positive, default=10, metavar="N", help="how many to classify (default: 10)")
    add("--image", type=Path, metavar="FILE", help="a PNG or JPEG of your own digit, to classify instead")
    add("--secret", type=Path, metavar="FILE", help="keeps the keys between runs (default: new keys)")
    options = parser.parse_args()

    if options.image:
        inputs = [(options.image.name, load_digit(options.image).reshape(1, 1, 28, 28))]
    else:
        digits, _ = bundled_inputs(options.digits)
        inputs = list(zip((f"A {label}" for label in digits.labels.tolist()), digits.images.split(1), strict=True))
    saved = hemm.Client.load_secret(options.secret) if options.secret and options.secret.exists() else None

    with hemm.connect(options.url, token=os.environ.get("HEMM_TORCH_TOKEN"), client=saved) as remote:
        print(f"Public keys: {remote.client.public_keys.nbytes / 1e6:.1f} MB, sent once")
        if options.secret and not saved:
            remote.client.save_secret(options.secret)
        for name, image in inputs:
            start = perf_counter()
            logits = remote(image)
            print(f"{name} is read as {int(logits.argmax())}, in {(perf_counter() - start) * 1e3:,.0f} ms")


if __name__ == "__main__":
    try:
        main()
    except (hemm.HemmError, UnusableImageError, OSError) as error:
        sys.exit(f"error: {error}")
