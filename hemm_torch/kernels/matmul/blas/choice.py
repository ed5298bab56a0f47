"""The algorithms on coefficient formats, and the choice among them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

from hemm_torch.backends.coefficients.basis import PRIME_BITS
from hemm_torch.core.parameters import MODULUS_LIMITS
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientAlgorithm
from hemm_torch.kernels.matmul.blas.mlwe import Mlwe
from hemm_torch.kernels.matmul.blas.precomputed import Precomputed
from hemm_torch.kernels.matmul.blas.problem import NoPrimes, Problem, Ring
from hemm_torch.kernels.matmul.blas.rgsw import ExternalProduct
from hemm_torch.kernels.matmul.blas.shared_a import SharedPart
from hemm_torch.kernels.matmul.blas.transpose import Transpose
from hemm_torch.kernels.matmul.blas.weights import SharedSecret

ALGORITHMS: dict[str, type[CoefficientAlgorithm]] = {
    kind.name: kind for kind in (SharedSecret, SharedPart, Mlwe, Precomputed, Transpose, ExternalProduct)
}

_INSECURE_RING = Ring(64, 1000)
_LARGEST_RING = 2**15
_RINGS_COMPARED = 2
_MOST_LIMBS = 6
# A further bit of scale that leaves more than this share of the noise is not worth having.
_USEFUL_BOOST = 0.97


def candidates(kind: type[CoefficientAlgorithm], problem: Problem, security: int | None) -> list[CoefficientAlgorithm]:
    """Those that are precise enough, on the smallest rings that hold any."""
    limits = {} if security is None else MODULUS_LIMITS[security]
    rings = [Ring(*item) for item in limits.items() if item[0] <= _LARGEST_RING] or [_INSECURE_RING]
    by_ring = (list(_on_ring(kind, problem, ring)) for ring in rings)
    return [candidate for found in islice(filter(None, by_ring), _RINGS_COMPARED) for candidate in found]


def _on_ring(kind: type[CoefficientAlgorithm], problem: Problem, ring: Ring) -> Iterator[CoefficientAlgorithm]:
    for oriented in problem.orientations:
        for limbs in range(1, _MOST_LIMBS + 1):
            for variant in kind.variants(oriented, ring, limbs):
                with suppress(NoPrimes):
                    yield _boosted(variant)


def _boosted(candidate: CoefficientAlgorithm) -> CoefficientAlgorithm:
    """With the least scale at which it is precise enough."""
    problem = candidate.problem
    for boost in count(1):
        if candidate.deviation <= problem.deviation:
            break
        boosted = replace(candidate, boost=boost)
        if boosted.deviation > _USEFUL_BOOST * candidate.deviation:
            raise NoPrimes
        candidate = boosted
    # A double has to hold each encoded element, and a ring each key.
    largest = max(scale * x.magnitude for scale, x in zip(candidate.scales, (problem.left, problem.right), strict=True))
    if largest >= 2**PRIME_BITS or candidate.parameters.modulus_bits > candidate.ring.limit:
        raise NoPrimes
    return candidate
