"""Turn a picture of one digit into what the networks were trained on."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from examples.pictures import UnusableImageError, read_picture

Pixels = NDArray[np.float32]

# MNIST fits each digit into a box of 20 pixels, and puts its centre of mass in the middle of a frame of 28.
BOX = 20
FRAME = 28

WORKING_SIZE = 1024
LEAST_CONTRAST = 0.05
PAPER_GRAIN = 0.25  # marks fainter than this share of the strongest are shading or compression noise
SPECK = 0.05  # outlying marks with less than this share of the largest mark's ink are dirt


def load_digit(path: Path) -> Tensor:
    """The digit in a PNG or JPEG file, as (1, 1, 28, 28) pixels in [0, 1], light on dark."""
    ink = _find_ink(_read_rgba(path))
    if ink.max() < LEAST_CONTRAST:
        raise UnusableImageError(f"{path} is blank: it should show one digit on a plain background")
    ink = np.clip((ink / ink.max() - PAPER_GRAIN) / (1 - PAPER_GRAIN), 0, 1)
    return torch.from_numpy(_centre(_fit_box(_crop(ink))))[None, None]


def _read_rgba(path: Path) -> Pixels:
    image = read_picture(path)
    image.thumbnail((WORKING_SIZE, WORKING_SIZE), Image.Resampling.BOX)
    return np.asarray(image, dtype=np.float32) / np.float32(255)


def _find_ink(rgba: Pixels) -> Pixels:
    """How far each pixel is from the background, whichever of the two is darker."""
    colour, opacity = rgba[..., :3], rgba[..., 3]
    visible = opacity > opacity.max() / 2
    if not visible.any():
        return np.zeros_like(opacity)
    if _is_cut_out(visible):
        return opacity
    # Most of a picture is paper, and so is most of its edge even when the digit is bold and closely cropped.
    paper = np.median(colour[_outline(visible)], axis=0)
    ink: Pixels = np.abs(colour - paper).max(axis=-1) * opacity
    return ink


def _is_cut_out(visible: NDArray[np.bool_]) -> bool:
    """Whether the visible pixels are a digit's strokes, and not a sheet (even a round one) that it is drawn on."""
    rows, columns = visible.any(axis=1), visible.any(axis=0)
    height, width = int(rows.sum()), int(columns.sum())
    is_upright_stroke = height > 2.5 * width and not visible.all()
    return is_upright_stroke or int(visible.sum()) < 0.75 * height * width


def _outline(region: NDArray[np.bool_]) -> NDArray[np.bool_]:
    padded = np.pad(region, 1)
    return region & ~(padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:])


def _crop(ink: Pixels) -> Pixels:
    for _ in range(2):  # a speck in the digit's own rows stretches them until the columns are cropped
        ink = ink[_span(ink.sum(axis=1))]
        ink = ink[:, _span(ink.sum(axis=0))]
    return ink


def _span(profile: Pixels) -> slice:
    """From the first mark to the last, specks aside. A mark is a run of inked positions."""
    mark = np.cumsum(profile == 0)
    mark_ink = np.bincount(mark, weights=profile)
    kept = np.flatnonzero((profile > 0) & (mark_ink[mark] >= SPECK * mark_ink.max()))
    return slice(kept[0], kept[-1] + 1)


def _fit_box(ink: Pixels) -> Pixels:
    height, width = (max(1, round(side * BOX / max(ink.shape))) for side in ink.shape)
    small = np.asarray(Image.fromarray(ink).resize((width, height), Image.Resampling.LANCZOS)).clip(0)
    brightened: Pixels = small / small.max()  # shrinking fades a thin pen's strokes
    return brightened


def _centre(digit: Pixels) -> Pixels:
    def padding(profile: Pixels) -> tuple[int, int]:
        centre_of_mass = np.average(np.arange(len(profile)), weights=profile)
        room = FRAME - len(profile)
        before = min(max(round(FRAME / 2 - centre_of_mass), 0), room)
        return before, room - before

    return np.pad(digit, (padding(digit.sum(axis=1)), padding(digit.sum(axis=0))))
