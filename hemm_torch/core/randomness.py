"""Noise from the operating system's generator, which no seed affects and no fork repeats."""

import math
import secrets

import numpy as np
import torch

from hemm_torch.core.sparse import Floats


def uniform_noise(*shape: int) -> Floats:
    """Returns independent numbers that are uniform between -1 and 1, and never reach either."""
    words = np.frombuffer(secrets.token_bytes(8 * math.prod(shape)), np.int64).reshape(shape)
    return ((words >> 11) + 0.5) / 2**52


def normal_noise(*shape: int) -> Floats:
    """Returns independent Gaussian numbers with a standard deviation of 1."""
    return (math.sqrt(2) * torch.from_numpy(uniform_noise(*shape)).erfinv()).numpy()
