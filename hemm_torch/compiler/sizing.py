"""Finds parameters on a given ring that serve some programs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache

import numpy as np

from hemm_torch.backends.protocol import Backend
from hemm_torch.compiler.demands import Demands
from hemm_torch.compiler.emulation import Emulator
from hemm_torch.compiler.moduli import budgets, precise_parameters, ring_degrees
from hemm_torch.compiler.options import Options
from hemm_torch.compiler.program import Program
from hemm_torch.core.parameters import Parameters
from hemm_torch.core.sparse import Floats

# Results may reach this share of the modulus; the rest is room in which to notice an overflow.
_USABLE_CAPACITY = 0.25
# Real noise has heavier tails than the Gaussian that is drawn, and other inputs may amplify it more.
_NOISE_SAFETY = 8
_NOISE_ROWS = 128
_NOISE_VALUES = 2**17


class Sizer(ABC):
    rings: list[int]

    @abstractmethod
    def estimate(self, ring: int, program: Program) -> Parameters | None:
        """Quickly, parameters that are no slower than those of `parameters`. `None` if there are none."""

    @abstractmethod
    def parameters(self, ring: int, programs: Sequence[Program]) -> Parameters | None: ...

    @abstractmethod
    def serves(self, parameters: Parameters, program: Program) -> bool: ...

    @abstractmethod
    def bounds(self, parameters: Parameters, program: Program) -> list[float]:
        """For each output, the largest value that decrypts."""

    @property
    @abstractmethod
    def demand(self) -> str:
        """What the parameters have to hold besides the depth, in words."""


class CkksSizer(Sizer):
    """Raises the scale until the emulated noise is within the precision."""

    def __init__(self, backend: type[Backend], inputs: list[Floats], demands: Demands, options: Options) -> None:
        self._backend, self._inputs, self._demands, self._options = backend, inputs, demands, options
        self.rings = ring_degrees(backend, options.security)
        self._search = cache(self._uncached_search)
        self.excess_noise = cache(self._uncached_excess_noise)

    def estimate(self, ring: int, program: Program) -> Parameters | None:
        return self._search(ring, *self._needs([program]), ())

    def parameters(self, ring: int, programs: Sequence[Program]) -> Parameters | None:
        return self._search(ring, *self._needs(programs), tuple(dict.fromkeys(programs)))

    def serves(self, parameters: Parameters, program: Program) -> bool:
        bounds = zip(self.bounds(parameters, program), self._demands.least_bounds, strict=True)
        roomy = program.depth <= parameters.depth and all(bound >= least for bound, least in bounds)
        return roomy and self.excess_noise(parameters, program) <= 1

    def least_headroom(self, program: Program) -> int:
        """The bits by which the base primes must exceed the scale."""
        return _headroom(program, self._demands.least_bounds)

    def bounds(self, parameters: Parameters, program: Program) -> list[float]:
        usable = [parameters.capacity * _USABLE_CAPACITY * program.units[value] for value in program.outputs]
        return list(map(min, self._demands.wanted_bounds, usable))

    @property
    def demand(self) -> str:
        return f"precision={self._options.precision}"

    def _needs(self, programs: Sequence[Program]) -> tuple[int, int, int]:
        """The depth, and the least and the wanted headroom."""
        least, wanted = (
            max(_headroom(program, bounds) for program in programs)
            for bounds in (self._demands.least_bounds, self._demands.wanted_bounds)
        )
        return max(program.depth for program in programs), least, wanted

    def _uncached_search(
        self, ring: int, depth: int, least: int, wanted: int, programs: tuple[Program, ...]
    ) -> Parameters | None:
        def excess_noise(parameters: Parameters) -> float:
            return float(np.max([self.excess_noise(parameters, program) for program in programs], initial=0))

        rings = budgets(self._backend, self._options.security, depth, least)
        return next(precise_parameters([rings[self.rings.index(ring)]], wanted, excess_noise), None)

    def _uncached_excess_noise(self, parameters: Parameters, program: Program) -> float:
        sample, options = _noise_sample(self._inputs, program), self._options
        exact, noisy = (
            Emulator(program, parameters, self._backend.traits, generator, encrypted_weights=options.encrypt_weights)(
                sample
            )
            for generator in (None, np.random.default_rng(0))
        )
        errors = [np.abs(x - y).max() / most for x, y, most in zip(noisy, exact, self._demands.largest, strict=True)]
        return float(np.max(errors) * _NOISE_SAFETY * 2.0**options.precision)


def _noise_sample(inputs: list[Floats], program: Program) -> list[Floats]:
    """The rows with the largest inputs and an even spread of the others; repeated, if there are few."""
    widest = max(program.features)
    # One row with many outputs samples the noise well enough.
    least = 8 if len(inputs[0]) > 1 or min(program.features[value] for value in program.outputs) < 2**10 else 1
    count = max(least, min(_NOISE_ROWS, _NOISE_VALUES // widest))
    largest = np.argsort(-np.linalg.norm(inputs[0], axis=1), kind="stable")[: count // 2]
    spread = np.linspace(0, len(inputs[0]) - 1, count - len(largest)).round().astype(int)
    return [values[np.r_[largest, spread]] for values in inputs]


def _headroom(program: Program, bounds: list[float]) -> int:
    stored = max(bound / program.units[value] for bound, value in zip(bounds, program.outputs, strict=True))
    return max(1, math.floor(math.log2(2 * stored / _USABLE_CAPACITY)) + 1)
