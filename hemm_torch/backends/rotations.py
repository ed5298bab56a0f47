"""Rotations by any step, composed from power-of-two keys where a step has no key of its own."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from hemm_torch.backends.protocol import Backend, Ciphertext, KeyMaterial, KeyRequest
from hemm_torch.core import Counts, HemmError


def power_of_two_steps(slots: int) -> set[int]:
    """Returns the steps ±2^k modulo `slots`, from which every rotation can be composed."""
    return {sign * 2**bit % slots for bit in range(slots.bit_length() - 1) for sign in (1, -1)}


def composing_keys(rotations: Mapping[int, int], slots: int) -> dict[int, int]:
    """Maps each power-of-two step that these rotations are composed from to the most limbs that its key must serve."""
    keys: dict[int, int] = {}
    for step, limbs in rotations.items():
        # Conjugation is no sum of steps.
        if step == slots:
            keys[step] = limbs
        while step % slots:
            hop = _lowest_digit(step) % slots
            keys[hop], step = max(keys.get(hop, 0), limbs), (step - hop) % slots
    return dict(sorted(keys.items()))


def _lowest_digit(step: int) -> int:
    """Returns the lowest nonzero term, ±2^k, of the non-adjacent form of `step`."""
    lowest = step & -step
    return -lowest if step & 2 * lowest else lowest


def composed_counts(counts: Counts, steps: Collection[int], slots: int) -> Counts:
    """Estimates `counts` under power-of-two keys: each intermediate step costs a rotation, and far less is hoisted."""
    starts, stops = set(), set()
    for step in steps:
        while step and step not in stops:
            stops.add(step)
            starts.add(step := (step - _lowest_digit(step)) % slots)
    extra = counts.rotations * len(stops) // len(steps) - counts.rotations
    return replace(
        counts,
        rotations=counts.rotations + extra,
        decompositions=max(counts.decompositions + extra, counts.rotations * len(starts) // len(steps)),
        divisions=counts.divisions + extra,
    )


@dataclass(frozen=True)
class Rotator:
    """Rotates ciphertexts of `limbs` primes. Steps that pass through the same intermediate rotation compute it once."""

    backend: Backend
    keys: KeyMaterial
    request: KeyRequest
    limbs: int

    def rotate(self, jobs: Sequence[tuple[Ciphertext, Iterable[int]]]) -> list[dict[int, Ciphertext]]:
        """Returns for each ciphertext a dict from step to rotated ciphertext, which may hold intermediate steps too."""
        reached = [{0: x} for x, _ in jobs]
        routes = [{hop for step in steps for hop in self._route(step)} for _, steps in jobs]
        while any(routes):
            ready: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
            for job, hops in enumerate(routes):
                for start, hop in sorted(hop for hop in hops if hop[0] in reached[job]):
                    ready[job, start].append(hop)
                    hops.remove((start, hop))
            rotated = self.backend.rotate(
                self.keys, [(reached[job][start], hops) for (job, start), hops in ready.items()]
            )
            for ((job, start), steps), results in zip(ready.items(), rotated, strict=True):
                reached[job].update(zip((self._wrap(start + step) for step in steps), results, strict=True))
        return reached

    def rotate_sum(self, sums: Sequence[Sequence[tuple[Ciphertext, int]]]) -> list[Ciphertext]:
        """Returns each sum of `(ciphertext, step)` rotations. At most one term of a sum may have step 0."""
        keyed = [self._keyed_terms(terms) for terms in sums]
        rotated = iter(self.backend.rotate_sum(self.keys, [terms for terms in keyed if terms]))
        parts = [
            [x for x, step in terms if step == 0] + ([next(rotated)] if moved else [])
            for terms, moved in zip(sums, keyed, strict=True)
        ]
        added = iter(self.backend.add(self.keys, [(part[0], part[1]) for part in parts if len(part) == 2]))
        return [next(added) if len(part) == 2 else part[0] for part in parts]

    def _keyed_terms(self, terms: Sequence[tuple[Ciphertext, int]]) -> list[tuple[Ciphertext, int]]:
        """Rewrites the rotating terms so that each step has a key. Those that share a last hop are summed first."""
        by_hop: defaultdict[int, list[tuple[Ciphertext, int]]] = defaultdict(list)
        for x, step in terms:
            if step:
                hop = self._hop(step)
                by_hop[hop].append((x, self._wrap(step - hop)))
        return [(self._sum_before_hop(rest), hop) for hop, rest in by_hop.items()]

    def _sum_before_hop(self, terms: Sequence[tuple[Ciphertext, int]]) -> Ciphertext:
        (x, step), *others = terms
        return self.rotate_sum([terms])[0] if step or others else x

    def _route(self, step: int) -> list[tuple[int, int]]:
        """Returns the `(start, hop)` pairs that lead from 0 to `step`, where a hop is a rotation that has a key."""
        if step == 0:
            return []
        hop = self._hop(step)
        start = self._wrap(step - hop)
        return [*self._route(start), (start, hop)]

    def _hop(self, step: int) -> int:
        """Returns `step` if it has a key, or else the lowest term of its non-adjacent form."""
        for hop in (step, self._wrap(_lowest_digit(step))):
            if self.request.rotations.get(hop, 0) >= self.limbs:
                return hop
        raise HemmError(
            f"These keys cannot rotate by {step} slots, as they were made for one model. Put the operation in the "
            "model and call hemm.convert again, or use general keys from hemm.Client(depth=..., bound=...)."
        )

    def _wrap(self, step: int) -> int:
        return step % self.backend.parameters.slots
