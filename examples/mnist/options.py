"""The demo's command line."""

import argparse
from dataclasses import dataclass
from pathlib import Path

DEFAULT_BATCH_SIZES = {"native": 4096, "tenseal": 16, "openfhe": 16, "simulate": 4096}
BATCH_SIZE_WITH_ENCRYPTED_WEIGHTS = 64  # the weights repeat for each digit of a batch, and so grow with it


@dataclass(frozen=True)
class Options:
    model: str
    backend: str
    encrypt_weights: bool
    batch_size: int
    full_test_set: bool
    data: Path
    image: Path | None
    output: Path

    @property
    def encrypted(self) -> bool:
        return self.backend != "simulate"


def parse_options() -> Options:
    parser = argparse.ArgumentParser(prog="python -m examples.mnist", description="Classify encrypted MNIST digits.")
    add = parser.add_argument
    add("--model", choices=("cnn", "mlp"), default="cnn", help="default: cnn")
    add("--backend", choices=DEFAULT_BATCH_SIZES, default="native", help="default: native; simulate does not encrypt")
    add("--encrypt-weights", action="store_true", help="hide the weights from the server too; the batch is then 64")
    add("--batch-size", type=positive, metavar="N", help="digits at once (default: 4096; 16 on tenseal and openfhe)")
    add("--full-test-set", action="store_true", help="classify all 10,000 test digits, downloading them if need be")
    add("--data", type=Path, default=Path("data"), metavar="DIR", help="torchvision's MNIST folder (default: data)")
    add("--image", type=Path, metavar="FILE", help="a PNG or JPEG of your own digit, to classify first")
    add("--output", type=Path, default=Path("outputs"), metavar="DIR", help="for the results (default: outputs)")
    arguments = parser.parse_args()
    default = BATCH_SIZE_WITH_ENCRYPTED_WEIGHTS if arguments.encrypt_weights else DEFAULT_BATCH_SIZES[arguments.backend]
    arguments.batch_size = arguments.batch_size or default
    return Options(**vars(arguments))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
