"""The choice of an algorithm by predicted time."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

from hemm_torch.backends.protocol import Backend, KeyRequest
from hemm_torch.backends.rotations import composed_counts
from hemm_torch.core.counts import Counts, Work
from hemm_torch.kernels.matmul.additive.choice import objections_to_rings
from hemm_torch.kernels.matmul.algorithm import LinearMap, MapAlgorithm, ProductAlgorithm
from hemm_torch.kernels.matmul.kernel import Kernel, Task, kernels
from hemm_torch.kernels.matmul.registry import ON_COEFFICIENTS, NotApplicable, registered
from hemm_torch.layouts.conversion import rough_conversion_counts
from hemm_torch.layouts.tiling import Tiling

SECONDS_PER_BYTE_SENT = 1e-9
# Such a layout takes 8 GB as ciphertexts of two primes.
MAX_LAYOUT_SLOTS = 2**27

# A kernel is not counted if even this share of its rough cost exceeds the best time so far.
_ROUGHNESS = 0.4
# A conversion of more places is not worked out, but taken to need a mask for every few places.
_LARGEST_PRICED = 2**21
_PLACES_TO_A_MASK = 4


@dataclass(frozen=True)
class Clock:
    """Predicts the time of work that starts at `level`."""

    backend: Backend
    level: int
    keys: KeyRequest | None = None
    """If they are fixed already, a step without a key is composed."""
    cached: bool = True
    """Whether plaintexts are encoded beforehand."""

    def seconds(self, work: Work) -> float:
        parameters, seconds = self.backend.parameters, 0.0
        composed = self.keys is not None and not work.steps.keys() <= self.keys.rotations.keys()
        for spent, counts in work.counts.items():
            if composed:
                counts = composed_counts(counts, work.steps, parameters.slots)
            # Provisional parameters may have fewer levels than the work.
            limbs = parameters.limbs(min(parameters.depth, max(0, self.level - spent)))
            seconds += self.backend.seconds(counts.without_encodings() if self.cached else counts, limbs)
        return seconds

    def seconds_of(self, **counts: int) -> float:
        return self.seconds(Work({0: Counts(**counts)}))

    def sending(self, count: int) -> float:
        size = self.backend.ciphertext_size(self.backend.parameters.limbs(self.backend.parameters.depth), fresh=True)
        return self.seconds_of(encryptions=count) + count * size * SECONDS_PER_BYTE_SENT

    def receiving(self, count: int) -> float:
        limbs = self.backend.parameters.limbs(0)
        size = self.backend.ciphertext_size(limbs, fresh=False)
        return self.backend.seconds(Counts(decryptions=count), limbs) + count * size * SECONDS_PER_BYTE_SENT

    def converting(self, source: Tiling, target: Tiling) -> float:
        if target.size > _LARGEST_PRICED:
            masks = target.size // _PLACES_TO_A_MASK
            return self.seconds_of(plain_multiplications=masks, encodings=masks)
        return 0.0 if source == target else self.seconds_of(**rough_conversion_counts(source, target))


def choose_map(problem: LinearMap, clock: Clock, forced: str | None = None) -> MapAlgorithm:
    """The algorithm with the least predicted time, or the `forced` one."""
    known = registered(MapAlgorithm)  # type: ignore[type-abstract]
    objections = {name: algorithm.objection(problem) for name, algorithm in known.items()}
    usable = [name for name, objection in objections.items() if objection is None]
    if forced is not None and forced not in usable:
        objections = (
            {forced: "it takes only the weights of a layer"} | objections_to_rings() | ON_COEFFICIENTS | objections
        )
        raise NotApplicable.among(forced, objections)
    candidates = (known[name](problem) for name in ([forced] if forced else usable))
    return min(candidates, key=lambda candidate: clock.seconds(candidate.work))


def objections_to(task: Task) -> Mapping[str, str | None]:
    """Each algorithm's, by name."""
    maps = dict.fromkeys(registered(MapAlgorithm), "it needs one operand to be constant weights")  # type: ignore[type-abstract]
    maps |= objections_to_rings() | ON_COEFFICIENTS
    return maps | {
        name: algorithm.objection(task.product(algorithm)) for name, algorithm in product_algorithms().items()
    }


def product_algorithms() -> dict[str, type[ProductAlgorithm]]:
    return registered(ProductAlgorithm)  # type: ignore[type-abstract]


def choose_kernel(
    task: Task,
    clock: Clock,
    around: Callable[[Kernel], Iterable[float]],
    forced: str | None = None,
    levels: int | None = None,
) -> Kernel:
    """The kernel with the least predicted time, with those of the work `around` it; within `levels` if any is."""
    known = product_algorithms()
    if forced is not None and (objections := objections_to(task))[forced]:
        raise NotApplicable.among(forced, objections)
    candidates = [kernel for name in ([forced] if forced else known) for kernel in kernels(known[name], task)]
    if not (candidates := [kernel for kernel in candidates if max(kernel.tiles) * task.slots <= MAX_LAYOUT_SLOTS]):
        reason = f"a matrix of {task.shape} would take more than the limit of {MAX_LAYOUT_SLOTS:,} slots"
        if forced is None:
            raise NotApplicable(f"No algorithm applies: {reason}. Multiply it in parts.")
        raise NotApplicable.among(forced, {**objections_to(task), forced: reason})
    if forced and (published := [kernel for kernel in candidates if kernel.algorithm.as_published]):
        candidates = published

    rotation = _ROUGHNESS * Clock(clock.backend, 1).seconds_of(rotations=1, divisions=1)
    best, least = candidates[0], (math.inf, math.inf)
    elsewhere: dict[Hashable, float] = {}
    # Those that keep inner lanes go first: where they need no conversions, they rule the others out early.
    for kernel in sorted(candidates, key=lambda kernel: (kernel.algorithm.inner_lanes == 1, kernel.rough_cost)):
        if least < (0, kernel.rough_cost * rotation):
            continue
        excess = 0 if levels is None else max(0, kernel.work.depth - levels)
        own = clock.seconds(kernel.work)
        if kernel.layout_key not in elsewhere and (excess, own) < least:
            elsewhere[kernel.layout_key] = _sum_below(around(kernel), math.inf if least[0] else least[1])
        if (rank := (excess, own + elsewhere.get(kernel.layout_key, math.inf))) < least:
            best, least = kernel, rank
    return best


def _sum_below(parts: Iterable[float], limit: float) -> float:
    """Each part is dear to work out, so the sum stops once it passes the limit."""
    total = 0.0
    for part in parts:
        if (total := total + part) > limit:
            break
    return total
