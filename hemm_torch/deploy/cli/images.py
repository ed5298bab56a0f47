"""PNG and JPEG files as inputs. A file does not say which numbers the model expects for its pixels."""

import math
import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hemm_torch.core import HemmError, Interval

SUFFIXES = (".png", ".jpg", ".jpeg")
_WHITES = (1.0, 255.0)
# A calibration from black to white has its centre about this near to the middle, as a share of white.
_OFF_CENTRE, _MOST_REACH = 0.15, 8


@dataclass(frozen=True)
class Pixels:
    """White becomes `white` and black zero. Then each channel loses its `mean`, and is divided by its `std`."""

    white: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        add = parser.add_argument_group("images").add_argument
        add("--white", type=float, metavar="X", help="the value of a white pixel, such as 1 or 255")
        add("--mean", type=float, nargs="+", metavar="X", help="subtracted after that: one, or one for each channel")
        add("--std", type=float, nargs="+", metavar="X", help="what it is then divided by")

    @staticmethod
    def of(arguments: Namespace) -> "Pixels":
        if not all(0 < x < math.inf for x in (arguments.white or 1, *(arguments.std or ()))) or arguments.white == 0:
            raise HemmError("--white and --std must be above 0. Give those that the model was trained with.")
        return Pixels(arguments.white, *(x and tuple(x) for x in (arguments.mean, arguments.std)))

    def values(self, path: Path, image: torch.Tensor, allowed: Interval | None) -> torch.Tensor:
        """Maps a `(channels, height, width)` image from 0 to 1. Without flags, the `allowed` range must tell how."""
        white = self.white or (1.0 if self != Pixels() else _white_for(path, allowed))
        mean, std = (torch.tensor(x).reshape(-1, 1, 1) for x in (self.mean or (0.0,), self.std or (1.0,)))
        if not {len(mean), len(std)} <= {1, len(image)}:
            raise HemmError(f"{path} has {len(image)} channel(s). Give --mean and --std one value, or one for each.")
        return (image * white - mean) / std


def read_image(path: Path, pixels: Pixels, shape: tuple[int, ...] | None, allowed: Interval | None) -> torch.Tensor:
    """Returns a batch of one image, in the `shape` of one item if that is known, and else with its channels first."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise HemmError(f"Reading {path} needs Pillow. Run: pip install pillow") from None
    try:
        with Image.open(path, formats=["PNG", "JPEG"]) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise HemmError(f"{path} cannot be read as an image ({error}). Save it again as PNG or JPEG.") from None
    if image.has_transparency_data and np.array(image.convert("RGBA"))[..., 3].min() < 255:
        raise HemmError(f"{path} is partly transparent, and its background is unknown. Save it without transparency.")
    (width, height), is_grey = image.size, image.mode in ("1", "L", "LA", "I", "I;16")
    forms: dict[tuple[int, ...], tuple[int, bool]] = {(height, width): (1, False)}
    forms |= {(c, height, width): (c, False) for c in (1, 3)} | {(height, width, c): (c, True) for c in (1, 3)}
    forms |= {(c * height * width,): (c, False) for c in (1, 3)}
    if (shape := shape or (1 if is_grey else 3, height, width)) not in forms:
        raise HemmError(f"{path} has {width} × {height} pixels, but the model takes items of {shape}. Resize it.")
    channels, last = forms[shape]
    values = pixels.values(path, _channels(image, channels), allowed)
    return (values.permute(1, 2, 0) if last else values).reshape(1, *shape)


def _channels(image: Any, count: int) -> torch.Tensor:
    # Pillow would clip 16 bits to 8.
    if image.mode.startswith("I"):
        return torch.from_numpy(np.array(image, np.float32) / (2**16 - 1)).expand(count, -1, -1)
    array = np.atleast_3d(np.array(image.convert("L" if count == 1 else "RGB"), np.float32) / 255)
    return torch.from_numpy(array).permute(2, 0, 1)


def _white_for(path: Path, allowed: Interval | None) -> float:
    if allowed is None:
        warnings.warn("Pixels are read as 0 to 1. Give --white, --mean and --std if the model differs.", stacklevel=2)
        return 1.0
    for white in _WHITES:
        if abs((allowed.low + allowed.high) / white / 2 - 0.5) <= _OFF_CENTRE and allowed.high <= _MOST_REACH * white:
            return white
    raise HemmError(
        f"The model takes values in {allowed}, which does not tell what the pixels of {path} should become. Give "
        "--white, --mean and --std as in training."
    )
