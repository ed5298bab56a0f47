"""Bootstrapping by OpenFHE's own routine, with the way from our scale to its own and back."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, cast

import numpy as np

from hemm_torch.backends.cache import plaintext_bytes
from hemm_torch.backends.evaluator import Ciphertexts
from hemm_torch.backends.openfhe.ckks import OpenFheCkks
from hemm_torch.backends.openfhe.recipe import (
    BABY_STEPS,
    LEAST_PERIOD,
    NOMINAL_BITS,
    REDUCTION_LEVELS,
    SCALE_BITS,
    Recipe,
    follows_the_recipe,
)
from hemm_torch.backends.protocol import Backend
from hemm_torch.core import (
    BootstrapParameters,
    Counts,
    Floats,
    HemmError,
    Interval,
    Matrix,
    Parameters,
    Work,
    find_primes,
)
from hemm_torch.core.parameters import primes_below
from hemm_torch.ir.cipher import Context, Program, ProgramBuilder, Value
from hemm_torch.kernels.arithmetic import emit_lowered
from hemm_torch.kernels.bootstrap.method import Bootstrapper, BootstrapRequest, BootstrapStep

_SPECIAL_BITS = OpenFheCkks.traits.max_prime_bits
_DIGITS = range(2, 13)
_ROTATION = Counts(rotations=1, decompositions=1, divisions=1)
# About what each level of the reduction does: a series by Paterson and Stockmeyer, then three doublings.
_PRODUCTS = (1, 2, 2, 4, 3, 1, 1, 1, 1)
_SCALARS = (0, 1, 2, 30, 0, 0, 0, 0, 0)
_CIPHERTEXTS_HELD = 32
# Measured for one coefficient, in units of the first prime. It comes from the primes, so it is the same on all rings.
_SINE_ERROR = 2.0**-34


class OpenFheBootstrapper(Bootstrapper):
    grades: ClassVar[int] = 1
    entry_bound: ClassVar[float] = 2.0**NOMINAL_BITS

    def __init__(self, parameters: BootstrapParameters) -> None:
        super().__init__(parameters, OpenFheCkks(parameters))
        if not follows_the_recipe(parameters):
            raise HemmError("The primes of these parameters do not suit bootstrapping. Convert the model again.")

    @classmethod
    def design(cls, request: BootstrapRequest) -> BootstrapParameters | None:
        ring, top = request.ring_degree, 1 + request.levels
        recipe = Recipe(ring, max(request.period, LEAST_PERIOD))
        chain = (recipe.base, *find_primes(ring, [request.scale_bits] * top), *recipe.primes)

        def with_special(count: int) -> BootstrapParameters:
            primes = chain[:1], chain[1:], tuple(islice(primes_below(_SPECIAL_BITS, 2 * ring), count))
            return BootstrapParameters(ring, *primes, request.scale_bits, OpenFheCkks.name, recipe.period, 1, top, 0)

        options = map(with_special, sorted({math.ceil(len(chain) / digits) for digits in _DIGITS}))
        fitting = [x for x in options if x.modulus_bits <= request.limit and OpenFheCkks.traits.admits(x)]
        # The fewest digits are the fastest, and have the smallest keys.
        return fitting[-1] if fitting else None

    def nbytes(self, program: Program) -> int:
        special, top = len(self.parameters.special), len(self.parameters.chain)
        encoded = sum(count * (top - spent + special) for spent, count in _stages(_recipe(self.parameters)))
        return plaintext_bytes(self.parameters, encoded)

    def emit(self, builder: ProgramBuilder, x: Value, bound: float) -> Value:
        x = emit_lowered(builder, x, self.entry_level(bound))
        own = builder.slots(x.type.tiling, self.parameters.exit_level, x.type.unit)
        return builder.emit(LibraryBootstrap, [x], own, self.gain(bound), bound)


@dataclass(frozen=True, eq=False)
class LibraryBootstrap(BootstrapStep):
    """Multiplies slots of up to `bound` by `gain`, and bootstraps them. OpenFHE does not offer the steps apart."""

    gain: float
    bound: float

    def run_encrypted(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        evaluator, parameters = context.evaluator, cast(BootstrapParameters, context.evaluator.parameters)
        backend, recipe = cast(OpenFheCkks, evaluator.backend), _recipe(parameters)
        x = evaluator.weighted_sum([(x, self.gain)], parameters.entry_level)
        # The routine multiplies by its own scale wherever it divides by a prime. The sine hides that in between.
        last, *to_coefficients = recipe.primes[: 1 + recipe.stages]
        drift = math.prod(2**SCALE_BITS / prime for prime in (parameters.rescaling[0], *to_coefficients))
        factor = parameters.scales[parameters.exit_level] * last / (parameters.scales[x.level] * self.gain * drift)
        weights = Matrix.from_dense(np.rint([[factor]]))
        results = (backend.combine(evaluator.keys, weights, [backend.bootstrap(evaluator.keys, y)]) for y in x.items)
        return evaluator.rescale([result for (result,) in results], parameters.exit_level + 1)

    def distorted(self, parameters: Parameters, values: Floats, generator: np.random.Generator) -> Floats:
        """The sine bends coefficients, not slots. Those are as large only if all slots are equal, as assumed here."""
        recipe = _recipe(parameters)
        angle = 2 * math.pi / 2.0**recipe.ratio_bits / self.bound
        deviation = _SINE_ERROR * 2.0**recipe.ratio_bits * math.sqrt(recipe.period) * self.bound
        return np.sin(angle * values) / angle + deviation * generator.standard_normal(values.shape)

    @property
    def valid_range(self) -> Interval:
        return self.range_for(self.bound)

    def work(self, backend: Backend, rows: int) -> Work:
        parameters, recipe, one, work = backend.parameters, _recipe(backend.parameters), Work(), Work()
        trace = Counts(rotations=len(recipe.trace)) + Counts(decompositions=1, divisions=1) * (len(recipe.trace) // 3)
        # The relinearization stands for a rescale, and asks for the key on all primes that OpenFHE needs.
        one.add(0, _ROTATION * 2 + trace + Counts(rescales=1, relinearizations=1), recipe.steps)
        for spent, diagonals in _stages(recipe):
            hoisted = Counts(rotations=BABY_STEPS - 1, plain_multiplications=diagonals, rescales=1)
            one.add(spent, hoisted + _ROTATION * math.ceil(diagonals / BABY_STEPS))
        # With all slots in use, the coefficients fill two ciphertexts.
        halves = 1 + (recipe.period == parameters.slots)
        for spent, (products, scalars) in enumerate(zip(_PRODUCTS, _SCALARS, strict=True), 1 + recipe.stages):
            one.add(spent, Counts(0, products, scalars, scalars, relinearizations=products) * halves)
        one.depth, one.held = parameters.depth - self.result.type.level, _CIPHERTEXTS_HELD
        work.include(one, times=self.result.type.tiling.tiles)
        return work


def _recipe(parameters: Parameters) -> Recipe:
    return Recipe(parameters.ring_degree, cast(BootstrapParameters, parameters).period)


def _stages(recipe: Recipe) -> list[tuple[int, int]]:
    """Returns the levels that are spent before each stage of both transforms, and its diagonals."""
    starts = 1, 1 + len(recipe.diagonals) + REDUCTION_LEVELS
    return [(start + stage, count) for start in starts for stage, count in enumerate(recipe.diagonals)]
