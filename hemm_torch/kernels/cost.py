"""The cost model: predicted seconds for work on the server, and for what the client encrypts, sends and decrypts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.ciphertext import polynomial_bytes
from hemm_torch.backends.protocol import Backend, KeyRequest
from hemm_torch.backends.rotations import composed_counts
from hemm_torch.core import Counts, Parameters, Work
from hemm_torch.ir.cipher import Layout, Operation, Program
from hemm_torch.layouts.conversion import rough_conversion_counts, sampled_tiles
from hemm_torch.layouts.tiling import Tiling

USUAL_BANDWIDTH = 1e9


class Transfer(NamedTuple):
    """What it takes to get a value to the server, or back."""

    client_seconds: float
    nbytes: int


@dataclass(frozen=True)
class CostModel:
    """Prices work that starts at `level`. Its formulas are fixed, so the same model always gives the same plan."""

    backend: Backend
    level: int = 0
    keys: KeyRequest | None = None
    """The keys, if they are fixed already. A step without a key is then composed of others."""
    cached: bool = True
    """Whether plaintexts are encoded beforehand."""
    bandwidth: float = USUAL_BANDWIDTH
    """The bytes a second between client and server."""

    def seconds(self, work: Work) -> float:
        parameters, seconds = self.backend.parameters, work.seconds
        if work.ladder_steps:
            seconds += self.backend.seconds(Counts(additions=work.ladder_steps), 0)
        if work.extended_products:
            special = parameters.special_for(parameters.limbs(min(parameters.depth, self.level)))
            seconds += self.backend.seconds(Counts(plain_multiplications=work.extended_products), len(special))
        composed = self.keys is not None and not work.steps.keys() <= self.keys.rotations.keys()
        for spent, counts in work.counts.items():
            if composed:
                counts = composed_counts(counts, work.steps, parameters.slots)
            if shared := work.shared_products[spent]:
                spared = int(shared * (1 - self.backend.traits.shared_product_cost))
                counts = replace(counts, multiplications=counts.multiplications - spared)
            # Provisional parameters may have fewer levels than the work.
            limbs = parameters.limbs(min(parameters.depth, max(0, self.level - spent)))
            seconds += self.backend.seconds(counts.without_encodings() if self.cached else counts, limbs)
        return seconds

    def seconds_of(self, **counts: int) -> float:
        return self.seconds(Work({0: Counts(**counts)}))

    @cached_property
    def least_rotation_seconds(self) -> float:
        """The time of a hoisted rotation at the lowest level that a product can start from."""
        return self.backend.seconds(Counts(rotations=1, divisions=1), self.backend.parameters.limbs(1))

    def transfer(self, layout: Layout, level: int, rows: int, *, up: bool) -> Transfer:
        """Prices that many rows in this layout, on their way `up` to the server or back."""
        if isinstance(layout, Tiling):
            return self._ciphertexts(layout.tiles * layout.blocks(rows), level, up=up)
        seconds, nbytes = 0.0, 0
        for window, form in layout.stacks:
            count, height, width = window.shape(rows)
            b, a = form.polynomials((height, width))
            seconds += count * max(b, a) * (costs.encryption_seconds if up else costs.decryption_seconds)(form.basis)
            # A fresh ciphertext has a seed in place of its `a`.
            nbytes += round(count * (b if up else b + a) * polynomial_bytes(form.basis))
        return Transfer(seconds, nbytes)

    def sending(self, count: int, *, up: bool) -> float:
        """Returns the seconds of client and link for that many fresh ciphertexts, or results."""
        seconds, nbytes = self._ciphertexts(count, self.backend.parameters.depth * up, up=up)
        return seconds + nbytes / self.bandwidth

    def converting(self, source: Tiling, target: Tiling) -> float:
        """Estimates the seconds of a `Repack` between these tilings."""
        sample = target.only(sampled_tiles(target.tiles))
        return 0.0 if source == target else self.seconds_of(**rough_conversion_counts(source, sample, target.tiles))

    def _ciphertexts(self, count: int, level: int, *, up: bool) -> Transfer:
        backend, counts = self.backend, Counts(encryptions=count) if up else Counts(decryptions=count)
        limbs = backend.parameters.limbs(level)
        return Transfer(backend.seconds(counts, limbs), count * backend.ciphertext_size(limbs, fresh=up))


def works_of(program: Program, backend: Backend, rows: int = 1) -> list[tuple[Operation, Work, int]]:
    """Returns each operation with its work on a block of that many rows, and the level at which that work starts."""
    works = ((operation, operation.work(backend, rows)) for operation in program.operations)
    return [(operation, work, operation.result.type.level + work.depth) for operation, work in works]


def program_seconds(program: Program, backend: Backend) -> float:
    """Returns the time of a program on one row, with its plaintexts encoded beforehand."""
    return sum(CostModel(backend, level).seconds(work) for _, work, level in works_of(program, backend))


def needed_keys(parameters: Parameters, works: Sequence[tuple[Operation, Work, int]]) -> KeyRequest:
    rotations: dict[int, int] = {}
    relinearization = 0
    # Products in coefficients have their keys in their parameters.
    for _, work, level in works if parameters.special else ():
        for step, spent in work.steps.items():
            rotations[step] = max(rotations.get(step, 0), parameters.limbs(level - spent))
        limbs = (parameters.limbs(level - spent) for spent, counts in work.counts.items() if counts.relinearizations)
        relinearization = max(relinearization, *limbs, 0)
    return KeyRequest(rotations, relinearization, tuple(sorted({x for _, work, _ in works for x in work.module_ranks})))
