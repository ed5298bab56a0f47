"""The double-hoisted sum of diagonals times rotations of native/src/transform.rs, on the device."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import TypeAlias

from hemm_torch.backends.cuda.device import Batch
from hemm_torch.backends.cuda.keys import Key
from hemm_torch.backends.cuda.keyswitch import KeySwitching, Term
from hemm_torch.backends.cuda.ntt import Ntt
from hemm_torch.backends.cuda.values import Ciphertext, Plaintext, ciphertexts, require

Group: TypeAlias = Sequence[tuple[int, Plaintext]]
"""The diagonals of one giant step, each with the number of its baby step. Number 0 does not rotate."""

_GROUPS_AT_ONCE = 4


class Transform:
    def __init__(self, ntt: Ntt, switching: KeySwitching) -> None:
        self._ntt, self._device, self._switching = ntt, ntt.device, switching

    def __call__(
        self,
        x: Ciphertext,
        babies: Sequence[Key],
        unmoved: Group,
        arms: Sequence[tuple[Key, Sequence[Group]]],
        folds: Sequence[Sequence[Key]],
    ) -> Ciphertext:
        switching, limbs = self._switching, x.limbs
        sums = iter(self._group_sums(x, babies, [unmoved, *(group for _, groups in arms for group in groups)]))
        total, pending = next(sums), [(key, list(islice(sums, len(groups)))) for key, groups in arms]
        # By Horner's rule, all arms at once: the last sum of each is rotated, and added to the one before.
        while moving := [(key, own) for key, own in pending if len(own) > 1]:
            jobs = [([(own.pop(), key)], own.pop()) for key, own in moving]
            for (_, own), result in zip(moving, self._giant_steps(jobs, limbs), strict=True):
                own.append(result)
        if pending:
            (total,) = self._giant_steps([([(own[0], key) for key, own in pending], total)], limbs)
        for keys in folds:
            (total,) = self._giant_steps([([(total, key) for key in keys], total)], limbs)
        return switching.divide(1, self._device.batch([total.address]), switching.basis(limbs), limbs - 1)[0]

    def _group_sums(self, x: Ciphertext, babies: Sequence[Key], groups: Sequence[Group]) -> list[Ciphertext]:
        """Returns each group's sum over the extended primes."""
        device, ntt, switching = self._device, self._ntt, self._switching
        primes = len(switching.basis(x.limbs))
        fits = all(0 <= baby <= len(babies) and plain.limbs == primes for group in groups for baby, plain in group)
        require(fits, "a diagonal does not fit")
        rotations, _held = switching.switches([switching.of(x, key) for key in (None, *babies)], x.limbs)
        runs = [_baby_steps(groups[i : i + _GROUPS_AT_ONCE]) for i in range(0, len(groups), _GROUPS_AT_ONCE)]
        words = [word for run in runs for (baby, _), own in run.items() for word in (*rotations[baby], *own)]
        table, sums = device.sums(list(map(len, runs)), words), device.empty(len(groups), primes, 2, ntt.degree)
        arguments = ntt.ring, switching.level(x.limbs), table, len(groups), Batch.of(sums)
        device.launch("transform_sums", (len(runs), ntt.degree, primes), arguments)
        return ciphertexts(sums)

    def _giant_steps(
        self, jobs: Sequence[tuple[Sequence[tuple[Ciphertext, Key]], Ciphertext]], limbs: int
    ) -> list[Ciphertext]:
        """Each job adds rotations to a sum, all over the extended primes. Only the parts a have to leave those."""
        switching, xs = self._switching, list(dict.fromkeys(x.address for terms, _ in jobs for x, _ in terms))
        divided = switching.divide(len(xs), self._device.batch(xs), switching.basis(limbs), limbs, parts=range(1, 2))
        parts = {x: own.address + switching.part_bytes for x, own in zip(xs, divided, strict=True)}
        sums = [
            [switching.addend(total), *(Term(key, parts[x.address], x.address, extended=True) for x, key in terms)]
            for terms, total in jobs
        ]
        return ciphertexts(switching.extended_sums(sums, limbs))


def _baby_steps(groups: Sequence[Group]) -> dict[tuple[int, int], list[int]]:
    """Returns the fields of the diagonals that each baby step meets. One that recurs in a group is listed again."""
    steps: dict[tuple[int, int], list[int]] = {}
    for number, group in enumerate(groups):
        seen = Counter[int]()
        for baby, plain in group:
            fields = steps.setdefault((baby, seen[baby]), [0] * 2 * _GROUPS_AT_ONCE)
            fields[2 * number : 2 * number + 2] = plain.address, plain.shift
            seen[baby] += 1
    return steps
