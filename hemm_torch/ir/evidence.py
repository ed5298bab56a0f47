"""Encrypted evidence that each row has stayed in the ranges that its polynomials and bootstraps are valid on.

A Chebyshev polynomial stays within ±1 on its interval, and grows exponentially outside. So the sum of such squares,
over all checked values, stays below a limit unless one is out of range. All values of a program keep each row in the
same lane, so the sum needs no rotation, and takes one ciphertext for each block.

A batch that leaves lanes empty is repeated in them. The first copy gets all evidence, and alone decides which rows are
flagged. The later copies each get the evidence of only some layers, which tells where a row left its range.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core import Counts, Floats, Work
from hemm_torch.layouts.tiling import Tiling

TOO_CLOSE = "compares values that are too close to tell apart. A lower tolerance or a higher precision narrows the gap."
SHARED_COPY = 1
"""The copy of the batch that holds only the evidence which could not be masked. Every other copy holds that too."""


@dataclass(frozen=True)
class RangeCheck:
    """Turns slots of up to ±1 into evidence, by that many `squarings` from level `squarings` down to level 0.

    The slots are multiplied by `amplitude` first. If `y = a · cos θ`, then `y² - a²/2` is `a²/2 · cos 2θ`, so each
    squaring but the last doubles the degree of a Chebyshev polynomial. The last makes the evidence positive.
    """

    squarings: int
    amplitude: float
    masked: bool
    """Whether a level is left for that first product. Otherwise it takes no mask, and the amplitude is whole."""

    @staticmethod
    def weighing(weight: float, squarings: int, *, masked: bool) -> "RangeCheck":
        """Returns the check whose `weight` is nearest to the given one."""
        amplitude = 2 * (math.sqrt(weight) / 2) ** 2.0 ** (1 - squarings)
        return RangeCheck(squarings, amplitude if masked else float(max(1, round(amplitude))), masked)

    @property
    def weight(self) -> float:
        """The most evidence that one value adds while it is in range."""
        return self._amplitudes[-1] ** 2

    def fits(self, level: int) -> bool:
        return level > self.squarings if self.masked else level == self.squarings

    def work(self, level: int, tiles: int) -> Work:
        """Returns the work on one block, for an operation that starts at `level`."""
        work, products = Work(), Counts(plain_multiplications=tiles, scalar_multiplications=tiles)
        if self.masked:
            work.add(level - self.squarings - 1, products + Counts(rescales=tiles))
        for own in range(self.squarings, 0, -1):
            work.add(level - own, Counts(multiplications=tiles, relinearizations=tiles if own > 1 else 1))
        return work

    def run(self, evaluator: Evaluator, x: Ciphertexts, tiles: int, bound: float, mask: Floats | None) -> Ciphertexts:
        """Returns a ciphertext for each block of `x`, whose slots are up to ±`bound`. `mask` repeats over `x`."""
        factor = self.amplitude / bound
        if mask is None:
            x = evaluator.weighted_sum([(x, factor)], self.squarings)
        else:
            x = evaluator.masked(x, factor * mask, self.squarings)
        for amplitude in self._amplitudes[1:]:
            x = evaluator.add_scalars(evaluator.multiply([(x, x)]), -amplitude)
        by_tile = (Ciphertexts(x.items[tile::tiles], x.level) for tile in range(tiles))
        return evaluator.multiply([(part, part) for part in by_tile])

    @property
    def _amplitudes(self) -> list[float]:
        return [2 * (self.amplitude / 2) ** 2**doublings for doublings in range(self.squarings)]


class CheckedLayer(NamedTuple):
    name: str
    masked: bool
    flags_ties: bool


def copy_numbers(layers: tuple[CheckedLayer, ...], lanes: int, rows: int) -> dict[CheckedLayer, int]:
    """Returns the copy of the batch that shows each layer's evidence. It is empty if there are too few to tell."""
    masked, free = [layer for layer in layers if layer.masked], lanes // rows - SHARED_COPY - 1
    if free < 1 or len({layer.name for layer in layers}) == 1:
        return {}
    numbers = {layer: SHARED_COPY + 1 + position * free // len(masked) for position, layer in enumerate(masked)}
    return {layer: numbers.get(layer, SHARED_COPY) for layer in layers}


@dataclass
class EvidenceSum:
    """Adds up the evidence of one call, which has that many `rows` in all."""

    layers: tuple[CheckedLayer, ...]
    rows: int
    _by_pass: dict[int, Ciphertexts] = field(default_factory=dict)

    @property
    def total(self) -> Ciphertexts:
        return Ciphertexts.join(list(self._by_pass.values()))

    def add(self, evaluator: Evaluator, first_row: int, evidence: Ciphertexts) -> None:
        earlier = self._by_pass.get(first_row)
        self._by_pass[first_row] = evaluator.add(earlier, evidence) if earlier else evidence

    def mask(self, layer: CheckedLayer, tiling: Tiling) -> Floats | None:
        """Returns 1 for each slot whose evidence counts, or `None` if all do."""
        number = copy_numbers(self.layers, tiling.lanes, self.rows).get(layer)
        if not (layer.masked and (number or tiling.junk)):
            return None
        lanes = np.isin(np.arange(tiling.lanes) // self.rows, (0, number)) if number else np.ones(tiling.lanes)
        if tiling.junk:
            return tiling.pack(np.outer(lanes, np.ones(tiling.features)))
        return np.tile(lanes.astype(float), (1, tiling.width))
