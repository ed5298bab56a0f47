"""Serve a trained network to clients that send encrypted digits. It never has a secret key."""

import argparse
import os
import sys
from pathlib import Path

import hemm_torch as hemm
import models
from examples.mnist.inputs import bundled_inputs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.mnist.server", description=__doc__)
    add = parser.add_argument
    add("--model", choices=("cnn", "mlp"), default="cnn", help="default: cnn")
    add("--port", type=int, default=8000, help="on 127.0.0.1 (default: 8000; 0 for any)")
    add("--keys", type=Path, default=Path("outputs/keys"), metavar="DIR", help="public keys (default: outputs/keys)")
    options = parser.parse_args()

    digits, calibration = bundled_inputs(1)
    model = hemm.convert(models.load(options.model), digits.images, calibration=calibration)
    print(model.plan, flush=True)
    hemm.serve(model, port=options.port, token=os.environ.get("HEMM_TORCH_TOKEN"), key_directory=options.keys)


if __name__ == "__main__":
    try:
        main()
    except hemm.HemmError as error:
        sys.exit(f"error: {error}")
