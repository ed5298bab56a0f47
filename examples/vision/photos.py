"""Photos as an ImageNet classifier takes them: the user's own, and public ones to calibrate on."""

from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib import cbook
from PIL import Image
from skimage import data
from torch import Tensor
from torchvision.transforms import v2

from examples.pictures import UnusableImageError, read_picture

SIZE = 224
CALIBRATION_CROPS = 48
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
# These come with scikit-image, which gives the credit for each.
_PUBLIC = "astronaut chelsea coffee rocket camera colorwheel hubble_deep_field immunohistochemistry page brick coins"

_normalized = v2.Compose(
    [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
)


def sample_photo() -> Path:
    """Returns Matplotlib's portrait of Grace Hopper, which is in the public domain and not among the calibration."""
    return Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


def load_photo(path: Path, size: int = SIZE) -> Tensor:
    """Returns the central square of a photo as `(1, 3, size, size)`."""
    photo = _on_white(path)
    square = v2.Compose([v2.CenterCrop(max(1, min(photo.size) * 7 // 8)), v2.Resize((size, size)), _normalized])
    image: Tensor = square(photo).as_subclass(Tensor)
    return image[None]


def calibration_crops(folder: Path | None = None, size: int = SIZE, count: int = CALIBRATION_CROPS) -> Tensor:
    """Returns `(crops, 3, size, size)` random parts of the photos in a folder, or else of a dozen public ones."""
    photos = _photos_in(folder) if folder else _public_photos()
    # Stronger contrast and colour stand in for the photos that a few could not show.
    changes = [v2.RandomResizedCrop(size, (0.15, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, (0.8, 2), (1, 2))]
    crop = v2.Compose([*changes, _normalized])
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return torch.stack([crop(photos[number % len(photos)]) for number in range(max(count, len(photos)))])


def _public_photos() -> Sequence[Image.Image]:
    arrays = [*(getattr(data, name)() for name in _PUBLIC.split()), data.stereo_motorcycle()[0]]
    return [Image.fromarray(array).convert("RGB") for array in arrays]


def _photos_in(folder: Path) -> Sequence[Image.Image]:
    paths = sorted(x for x in folder.iterdir() if x.suffix.lower() in _SUFFIXES and not x.name.startswith("."))
    if not paths:
        raise UnusableImageError(f"{folder} holds no PNG, JPEG or WebP photo")
    return [_on_white(path) for path in paths]


def _on_white(path: Path) -> Image.Image:
    photo = read_picture(path)
    photo.thumbnail((4 * SIZE, 4 * SIZE))
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")
