"""Draw digits beside what the server sees of them, and the predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

SIDE = 28


@dataclass(frozen=True)
class Exhibit:
    image: Tensor
    ciphertext: bytes
    prediction: int
    pytorch_prediction: int


def save_picture(exhibits: Sequence[Exhibit], path: Path, *, encrypted: bool) -> None:
    figure = Figure(figsize=(1.3 * len(exhibits) + 1.6, 4.4), layout="constrained")
    figure.suptitle("Encrypted MNIST" if encrypted else "Simulation: NOT ENCRYPTED")
    grid = figure.subplots(3, len(exhibits), squeeze=False, subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
    for exhibit, (digit, seen, answer) in zip(exhibits, grid.T, strict=True):
        digit.imshow(exhibit.image.reshape(SIDE, SIDE), cmap="gray", vmin=0, vmax=1)
        # The middle of a ciphertext is well clear of its header.
        excerpt = np.frombuffer(exhibit.ciphertext, np.uint8, count=SIDE**2, offset=len(exhibit.ciphertext) // 2)
        seen.imshow(excerpt.reshape(SIDE, SIDE), cmap="gray", vmin=0, vmax=255)
        colour = "tab:green" if exhibit.prediction == exhibit.pytorch_prediction else "tab:red"
        answer.text(0.5, 0.55, str(exhibit.prediction), size=36, color=colour, ha="center", va="center")
        answer.text(0.5, 0.1, f"PyTorch: {exhibit.pytorch_prediction}", ha="center")

    server_view = "ciphertext bytes" if encrypted else "simulated slots"
    captions = ["The client's\ndigit", f"The server sees\n{server_view}", "The client's\nanswer"]
    for axes, caption in zip(grid[:, 0], captions, strict=True):
        axes.set_ylabel(caption, rotation=0, ha="right", va="center")
    figure.savefig(path, dpi=120, bbox_inches="tight")
