"""Reads a picture as people save it: turned by a tag, transparent, or with 16 bits."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError


class UnusableImageError(Exception):
    """The file holds no picture that can be used."""


def read_picture(path: Path) -> Image.Image:
    """Returns the picture in a PNG, JPEG or WebP file, upright and in RGBA."""
    try:
        with Image.open(path, formats=["PNG", "JPEG", "WEBP"]) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGBA")
    except UnidentifiedImageError:
        raise UnusableImageError(f"{path} is not a PNG or JPEG image, nor WebP") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnusableImageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
