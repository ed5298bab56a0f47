"""Runs element-wise code on the simulator, to count its operations or to predict its noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.registry import backend_type
from hemm_torch.backends.simulate import Simulator, Slots
from hemm_torch.core import Floats, Parameters, Traits, Work, noise
from hemm_torch.layouts.tiling import Tiling

SlotFunction: TypeAlias = Callable[[Evaluator, list[Ciphertexts], Tiling], Ciphertexts]
"""Computes on ciphertexts that all lie in the given tiling."""


def counted(function: SlotFunction, levels: Sequence[int], parameters: Parameters | None = None) -> Work:
    """Returns the work of `function` on one ciphertext at each of these levels, apart from encoding constants."""
    top = max(levels)
    # Without a chain of primes of their own, any will do.
    if parameters is None or not parameters.special:
        parameters = Parameters(16, (2**40,), (2**30,) * top, (2**40,), 30)
    simulator, result, _ = _simulated(function, [np.zeros(1)] * len(levels), levels, parameters, None)
    spent = {parameters.limbs(level): top - level for level in range(result.level, top + 1)}
    counts = {spent[limbs]: own.without_encodings() for limbs, own in simulator.counts_by_limbs.items()}
    return Work(counts, depth=top - result.level)


@dataclass(frozen=True)
class Noise:
    """Draws the noise that CKKS is predicted to add under these parameters, on a backend with these traits."""

    parameters: Parameters
    traits: Traits
    generator: np.random.Generator
    encrypts_weights: bool = False

    def added(self, values: Floats, deviation: Floats | float) -> Floats:
        return noise.added(values, deviation, self.generator)

    def rescaled(self, values: Floats, level: int) -> Floats:
        """Adds the noise of a rescale to this level."""
        return self.added(values, noise.rounding(self.parameters) / self.parameters.scales[level])

    def simulated(self, function: SlotFunction, values: Sequence[Floats], levels: Sequence[int]) -> Floats:
        """Runs `function` on arrays of one shape at these levels, with the noise of each operation within it."""
        _, _, slots = _simulated(function, [x.ravel() for x in values], levels, self.parameters, self.generator)
        return slots.reshape(values[0].shape)


def _simulated(
    function: SlotFunction,
    vectors: Sequence[Floats],
    levels: Sequence[int],
    parameters: Parameters,
    generator: np.random.Generator | None,
) -> tuple[Simulator, Ciphertexts, Floats]:
    """Puts each vector in one ciphertext of its own length. Returns the simulator, the result and its slots."""
    kind = backend_type(Simulator.name, parameters.scheme)
    assert issubclass(kind, Simulator)
    simulator, request = kind(parameters, generator), KeyRequest(relinearization=len(parameters.chain))
    inputs = [
        Ciphertexts([Slots(x * parameters.scales[level], parameters.limbs(level))], level)
        for x, level in zip(vectors, levels, strict=True)
    ]
    with np.errstate(over="ignore", invalid="ignore"):
        result = function(Evaluator(simulator, request, request), inputs, Tiling(len(vectors[0]), 1, len(vectors[0])))
    return simulator, result, result.items[0].values / parameters.scales[result.level]
