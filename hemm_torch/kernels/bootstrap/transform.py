"""One stage of the map between slots and coefficients, on native ciphertexts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from hemm_torch._native import Ciphertext, Diagonal
from hemm_torch.backends.native import NativeBackend, NativeKeys
from hemm_torch.core.counts import Counts
from hemm_torch.kernels.bootstrap.fourier import Stage


@dataclass(frozen=True)
class Transform:
    backend: NativeBackend
    stage: Stage
    level: int
    gain: float
    inverse: bool

    @property
    def limbs(self) -> int:
        return self.backend.parameters.limbs(self.level)

    @property
    def steps(self) -> list[int]:
        return [*self._baby_steps, *(step for step, _ in self._arms)]

    @property
    def work(self) -> list[tuple[Counts, int]]:
        """Counts with their limbs. A giant step divides one part of two, and products cover the special primes."""
        giants = len(self.stage.giants) - 1
        switching = Counts(
            rotations=self.stage.babies - 1 + giants, decompositions=1 + giants, divisions=1 + giants // 2
        )
        return [(switching, self.limbs), (Counts(plain_multiplications=len(self.stage.multiples)), self._extended)]

    @property
    def nbytes(self) -> int:
        return 16 * len(self.stage.multiples) * self.stage.period * self._extended

    @property
    def held_bytes(self) -> int:
        ciphertexts = self.stage.babies + len(self.stage.giants) + 2
        return 16 * ciphertexts * self.backend.parameters.ring_degree * self._extended

    def run(self, keys: NativeKeys, x: Ciphertext) -> Ciphertext:
        babies = [keys.switching[step] for step in self._baby_steps]
        arms = [(keys.switching[step], [self._groups[giant] for giant in giants]) for step, giants in self._arms]
        return self.backend.bootstrapping.transform(x, babies, self._groups[0], arms)

    @property
    def _extended(self) -> int:
        return self.limbs + len(self.backend.parameters.special)

    def _step(self, multiple: int) -> int:
        """Complex slots that move by an odd offset have to be conjugated too."""
        offset, slots = multiple * self.stage.stride, self.backend.parameters.slots
        return offset % slots + offset % 2 * slots

    @property
    def _baby_steps(self) -> list[int]:
        return [self._step(baby) for baby in range(1, self.stage.babies)]

    @property
    def _arms(self) -> list[tuple[int, range]]:
        """For each direction, its step and its giants from the nearest."""
        giants = self.stage.giants
        arms = range(1, giants.stop), range(-1, giants.start - 1, -1)
        return [(self._step(arm.step * self.stage.babies), arm) for arm in arms if arm]

    @cached_property
    def _groups(self) -> dict[int, list[tuple[int, Diagonal]]]:
        stage, scale = self.stage, self.backend.parameters.scales[self.level]
        encoded = self.backend.bootstrapping.encode(
            stage.diagonals(inverse=self.inverse), self.gain * scale, self.limbs
        )
        groups: dict[int, list[tuple[int, Diagonal]]] = {giant: [] for giant in stage.giants}
        for multiple, diagonal in zip(stage.multiples, encoded, strict=True):
            groups[multiple // stage.babies].append((multiple % stage.babies, diagonal))
        return groups
