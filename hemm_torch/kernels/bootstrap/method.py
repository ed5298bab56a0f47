"""What the planner and the executor need of a way to bootstrap."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.simulate import Simulator
from hemm_torch.core.counts import Counts
from hemm_torch.core.parameters import BootstrapParameters
from hemm_torch.core.sparse import Floats


@dataclass(frozen=True)
class Wish:
    """What parameters are wanted for."""

    ring_degree: int
    limit: int
    """The most bits of all primes together."""
    period: int
    levels: int
    """From one bootstrap to the next."""
    scale_bits: int
    grade: int


class Bootstrapper(ABC):
    """For one set of parameters. It holds no key."""

    grades: ClassVar[int]

    def __init__(self, parameters: BootstrapParameters) -> None:
        self.parameters = parameters

    def __reduce__(self) -> tuple[type[Bootstrapper], tuple[BootstrapParameters]]:
        return type(self), (self.parameters,)

    @classmethod
    @abstractmethod
    def design(cls, wish: Wish) -> BootstrapParameters | None:
        """`None` if no parameters fit."""

    @property
    @abstractmethod
    def keys(self) -> KeyRequest:
        """Those that it needs beyond what the backend makes for these parameters."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory of its plaintexts and of the ciphertexts in flight."""

    @abstractmethod
    def entry_level(self, bound: float) -> int:
        """The level that slots of up to `bound` must still have."""

    @abstractmethod
    def counts(self, ciphertexts: int) -> Counts: ...

    @abstractmethod
    def seconds(self, ciphertexts: int) -> float: ...

    @abstractmethod
    def distorted(self, values: Floats, generator: np.random.Generator) -> Floats:
        """Values whose bound is 1, with the predicted error."""

    @abstractmethod
    def _run(self, evaluator: Evaluator, x: Ciphertexts, bound: float) -> Ciphertexts: ...

    def run(self, evaluator: Evaluator, x: Ciphertexts, bound: float) -> Ciphertexts:
        """The same slots at the exit level. The error is relative to `bound`, and grows fast beyond it."""
        evaluator.level_after(x.level, self.entry_level(bound))
        if not isinstance(simulator := evaluator.backend, Simulator):
            return self._run(evaluator, x, bound)
        slots = simulator.decrypt(None, x.items, self.parameters.scales[x.level])
        if simulator.generator is not None:
            slots = bound * self.distorted(slots / bound, simulator.generator)
        return evaluator.encrypt(slots, self.parameters.exit_level)
