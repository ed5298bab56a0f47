"""Choose the digits to classify, and different ones to calibrate on."""

from pathlib import Path

import torch
from torch import Tensor

from models.digits import Digits, bundled_digits, torchvision_digits

BUNDLED_DIGITS_TO_CLASSIFY = 4096
TRAINING_DIGITS_TO_CALIBRATE_ON = 5000


def bundled_inputs(count: int) -> tuple[Digits, Tensor]:
    """`count` digits, which repeat after the first 4096, and calibration images. Needs no download."""
    digits = bundled_digits()
    return digits[torch.arange(count) % BUNDLED_DIGITS_TO_CLASSIFY], digits.images[BUNDLED_DIGITS_TO_CLASSIFY:]


def full_test_set_inputs(directory: Path) -> tuple[Digits, Tensor]:
    """All 10,000 test digits, and calibration images from the training set."""
    try:
        test, training = (torchvision_digits(directory, train=train) for train in (False, True))
    except RuntimeError as error:  # how torchvision reports a failed download
        raise OSError(f"MNIST is not in {directory} and could not be downloaded: pass --data DIR") from error
    return test, training.images[:TRAINING_DIGITS_TO_CALIBRATE_ON].clone()
