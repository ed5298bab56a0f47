"""The baby-step giant-step method, which every sum of rotations times diagonals goes through."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, cast

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import Ciphertext, PeriodicBackend, Plaintext
from hemm_torch.backends.rotations import Rotator
from hemm_torch.core import Counts, Indices, Work, distinct

Products: TypeAlias = Callable[[int, int, list[list[tuple[Ciphertext, int]]]], Ciphertexts]
"""Takes a run of diagonals, and sums of a ciphertext times the diagonal at a position in that run. Returns the sums."""


@dataclass(frozen=True, eq=False)
class BabyGiantSteps:
    """Computes `y[output] = Σ diagonal ⊙ rotate(x[input], offset)`, with few rotations.

    Each offset is split into a baby step below `stride` and a giant step. The inputs are rotated by the baby steps,
    and the products that share a giant step are summed before it. So a diagonal must come rotated back by its giant
    step. The three arrays have an element for each diagonal, sorted by output and then by offset.
    """

    outputs: Indices
    offsets: Indices
    inputs: Indices
    stride: int
    unit: int
    """The slots that an offset of 1 rotates by."""
    slots: int
    by_horner: bool = False
    """Whether `run` rotates by one giant step again and again, as the double-hoisted form does, with a single key."""
    is_complex: bool = False
    """Whether the slots are complex. Those that move by an odd step have to be conjugated too."""

    @property
    def giants(self) -> Indices:
        """The giant step of each diagonal."""
        return self.offsets - self.offsets % self.stride

    @cached_property
    def rotations(self) -> tuple[Indices, Indices]:
        """The baby and the giant rotations that are made, each as `(2, count)`: its input or output, and its step."""
        width = self.slots // self.unit

        def made(tiles: Indices, offsets: Indices) -> Indices:
            tiles, offsets = np.divmod(distinct(tiles * width + offsets % width), width)
            return np.stack([tiles, offsets * self.unit])[:, offsets > 0]

        return made(self.inputs, self.offsets % self.stride), made(self.outputs, self.giants)

    @property
    def sums(self) -> int:
        """How many sums of products there are: one for each output and giant step."""
        return 1 + int(np.count_nonzero(np.diff(self.outputs) | np.diff(self.giants)))

    def work(self, products: Counts, *, rescaled: bool) -> Work:
        """Returns the work of `run` with these products. The giant steps run a level lower if those are `rescaled`."""
        (inputs, babies), (outputs, giants) = self.rotations
        moved, unmoved = len(distinct(outputs)), self.sums - len(giants)
        work = Work(depth=1, held=len(babies) + int(np.bincount(outputs).max(initial=0)))
        work.add(0, products + Counts(len(babies), decompositions=len(distinct(inputs)), divisions=len(babies)))
        work.add(0, Counts(), distinct(babies).tolist())
        additions = moved + unmoved - int(self.outputs[-1] + 1)
        late = Counts(len(giants), decompositions=len(giants), divisions=moved, additions=additions)
        work.add(int(rescaled), late, distinct(giants).tolist())
        return work

    def run(self, evaluator: Evaluator, x: Ciphertexts, products: Products, at_once: int) -> Ciphertexts:
        """Returns the outputs, at the level at which `products` leaves its sums. It takes about `at_once` diagonals."""
        rotated = evaluator.rotator(x.level).rotate(list(zip(x.items, self._babies(len(x.items)), strict=True)))
        giant_terms: defaultdict[int, list[tuple[Ciphertext, int]]] = defaultdict(list)
        results: list[Ciphertext] = []
        start, batch, last = 0, {}, next(reversed(self._groups))
        for key, terms in self._groups.items():
            batch[key], stop = [(rotated[tile][step], i - start) for i, tile, step in terms], terms[-1][0] + 1
            if stop - start >= at_once or key == last:
                sums = products(start, stop, list(batch.values()))
                for (tile, step), total in zip(batch, sums.items, strict=True):
                    giant_terms[tile].append((total, step))
                # Outputs that have all their sums are finished now, so that those do not pile up.
                complete = [giant_terms.pop(tile) for tile in range(len(results), key[0] + (key == last))]
                results += self._giant_sums(evaluator.rotator(sums.level), complete) if complete else []
                start, batch = stop, {}
        return Ciphertexts(results, sums.level)

    def double_hoisted_work(self) -> Work:
        """Returns the work of `run_double_hoisted`, in which a giant step divides only one part of two."""
        babies, giants = (len(steps) for _, steps in self.rotations)
        counts = Counts(babies + giants, 0, len(self.offsets), decompositions=1 + giants, divisions=1 + giants // 2)
        work = Work(depth=1, held=babies + giants + 4)
        work.add(0, counts, [*self._baby_steps, *(step for step, _ in self._arms)])
        return work

    def run_double_hoisted(
        self, evaluator: Evaluator, x: Ciphertext, diagonals: Sequence[Plaintext], folds: Sequence[Sequence[int]] = ()
    ) -> Ciphertext:
        """Does what `run`, any `folds` and a rescale do, in one call of the backend, for one ciphertext.

        The offsets must be consecutive. Giant steps go by Horner's rule, so each direction needs a single key.
        """
        groups = defaultdict(list)
        for offset, diagonal in zip(self.offsets.tolist(), diagonals, strict=True):
            groups[offset // self.stride].append((offset % self.stride, diagonal))
        arms = [(step, [groups[giant] for giant in giants]) for step, giants in self._arms]
        backend = cast(PeriodicBackend, evaluator.backend)
        return backend.transform(evaluator.keys, x, self._baby_steps, groups[0], arms, folds)

    def _giant_sums(self, rotator: Rotator, sums: list[list[tuple[Ciphertext, int]]]) -> list[Ciphertext]:
        if not self.by_horner:
            return rotator.rotate_sum(sums)
        ((*terms, (total, _)),) = sums
        for term, _ in reversed(terms):
            (total,) = rotator.rotate_sum([[(term, 0), (total, self._step(self.stride))]])
        return [total]

    def _babies(self, count: int) -> list[list[int]]:
        steps: list[list[int]] = [[] for _ in range(count)]
        for tile, step in self.rotations[0].T.tolist():
            steps[tile].append(step)
        return steps

    @cached_property
    def _groups(self) -> dict[tuple[int, int], list[tuple[int, int, int]]]:
        """For each output and giant step, the terms of its sum: the diagonal, the input and the baby step."""
        babies, giants = (x * self.unit % self.slots for x in (self.offsets % self.stride, self.giants))
        groups, terms = defaultdict(list), np.c_[self.outputs, giants, self.inputs, babies].tolist()
        for diagonal, (output, giant, tile, baby) in enumerate(terms):
            groups[output, giant].append((diagonal, tile, baby))
        return groups

    def _step(self, offset: int) -> int:
        """Adding `slots` to a step asks for a conjugation."""
        return offset * self.unit % self.slots + self.is_complex * offset * self.unit % 2 * self.slots

    @property
    def _baby_steps(self) -> list[int]:
        return [self._step(baby) for baby in range(1, self.stride)]

    @property
    def _arms(self) -> list[tuple[int, range]]:
        """For each direction, its step and the numbers of its giant steps, from the nearest."""
        first, last = (int(self.offsets[end]) // self.stride for end in (0, -1))
        arms = range(1, last + 1), range(-1, first - 1, -1)
        return [(self._step(arm.step * self.stride), arm) for arm in arms if arm]
