"""The search for a plan in coefficients: an algorithm, a ring and primes for a model of products and sums."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice, product
from typing import Any, cast

from hemm_torch.backends.coefficients.backend import CoefficientBackend
from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.protocol import Backend
from hemm_torch.compiler.layout.coefficients import NoConversion
from hemm_torch.compiler.parameters.coefficients import NoiseBudget
from hemm_torch.compiler.schedule.coefficients import Setting, schedule_in_coefficients
from hemm_torch.compiler.schedule.estimate import Candidate, Estimate, Rank
from hemm_torch.compiler.search.search import Search
from hemm_torch.core import MODULUS_LIMITS, HemmError
from hemm_torch.core.sparse import MAX_ENTRIES
from hemm_torch.ir.graph import Linear, MatMul, Node, Sum, Transposition, product_terms
from hemm_torch.kernels.matmul.algorithm import MatrixProduct
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientKernel
from hemm_torch.kernels.matmul.blas.problem import NoPrimes, Ring
from hemm_torch.kernels.matmul.blas.residues import Blas
from hemm_torch.kernels.matmul.registry import NotApplicable, registered
from hemm_torch.kernels.transposition import CiphertextTranspose

# A smaller product has milliseconds to gain, and its result in slots takes further operations.
LEAST_TERMS = 2**22
# On a sample of shapes, coefficients were at least 1.5 times slower wherever the first release kept to slots.
_CLEARLY_SLOWER = 4 / 3
# A layer on this many vectors of one input fills enough of a polynomial, as in a product from both sides.
_MANY_GROUPS = 128
_INSECURE_RING = Ring(64, 1000)
_LARGEST_RING = 2**15
_RINGS_COMPARED = 2
_MOST_LIMBS = 6
# A further bit of scale that leaves more than this share of the noise is not worth having.
_USEFUL_BOOST = 0.97
# Whoever forces an algorithm that prepares something for each client is taken to expect this many calls from each.
_MANY_CALLS = 32


class CoefficientSearch(Search):
    """Leaves compact kernels out of the contest with slots, unless they are asked for, and `settled` brings them back.

    A tensor in slots takes further operations, and the public key can encrypt it. Programs rely on that wherever the
    other kernels in coefficients are clearly slower than slots, so there a compact one must not take their place.
    """

    _fastest: Candidate | None = None
    _contestant: Candidate | None = None
    _mismatch: NoConversion | None = None

    @cached_property
    def is_required(self) -> bool:
        """Whether a plan in coefficients, if there is one, is taken without a look at slots."""
        nodes = self.problem.graph.nodes
        calls_transpose = any(isinstance(node, Transposition) for node in nodes)
        layers = [node for node in nodes if isinstance(node, Linear)]
        large = len(layers) > 1 and any(x.entries > MAX_ENTRIES and len(x.groups) >= _MANY_GROUPS for x in layers)
        return self._is_forced or ((calls_transpose or large) and self._has_dense_products)

    @cached_property
    def _has_dense_products(self) -> bool:
        """Whether each layer of the model is a whole matrix, and so worth a GEMM."""
        return all(node.weights.is_dense for node in self.problem.graph.nodes if isinstance(node, Linear))

    @cached_property
    def _is_forced(self) -> bool:
        """Whether a forced algorithm rules slots out."""
        own = registered(CoefficientKernel)
        return any(x in own or (x == Blas.name and isinstance(node, MatMul)) for node, x in self.problem.forced.items())

    def best(self, incumbent: Candidate | None) -> Candidate | None:
        problem, forced = self.problem, self.problem.forced
        if not (self.is_required or self._is_one_large_product()):
            return None
        try:
            if objection := self._objection():
                raise NoConversion(objection)
            found = self._candidates(NoiseBudget(problem))
            # The rows of a batch make one tall matrix, whose transpose is not that of each row's own.
            if self._mismatch and not found:
                found = self._candidates(NoiseBudget(problem, joins_rows=False))
            if self._mismatch and not found:
                raise self._mismatch
        except NoConversion as error:
            # Slots give their own reason for refusing `blas`.
            if name := next((x for x in forced.values() if x in registered(CoefficientKernel)), None):
                raise NotApplicable.because(name, str(error)) from None
            return None
        if self._is_forced and not found:
            raise HemmError(
                f"{next(iter(forced)).names[0]}: no parameters of {next(iter(forced.values()))!r} give "
                f"precision={self.options.precision} at security={self.options.security}. Lower the precision or the "
                "margin, or leave the algorithm out."
            )
        found = [x for x in found if self._is_forced or not x.rank.too_many_keys]
        self._fastest = min(found, key=_rank_over_many_calls if self._is_forced else lambda x: x.rank, default=None)
        if self.is_required or self.options.bandwidth:
            return self._fastest
        self._contestant = min((x for x in found if not _is_compact(x)), key=lambda x: x.rank, default=None)
        return self._contestant

    def settled(self, winner: Candidate | None) -> Candidate | None:
        """Returns the plan to take, given the winner of all searches."""
        if winner is None or self._fastest is None:
            return winner or self._fastest
        is_close = self._contestant and self._contestant.rank.seconds < _CLEARLY_SLOWER * winner.rank.seconds
        is_open = is_close or winner.rank.too_many_keys or winner.rank.too_large
        return min(winner, self._fastest, key=lambda x: x.rank) if is_open else winner

    def _candidates(self, budget: NoiseBudget) -> list[Candidate]:
        names = _names()
        if (forced := self.problem.forced).keys() == budget.products.keys():
            names = [*forced.values(), *names][:1]
        return [candidate for name in names for candidate in self._with_algorithm(budget, name)]

    def _is_one_large_product(self) -> bool:
        """A smaller model keeps to slots unless it asks, as its tensors allow more there."""
        graph = self.problem.graph
        products = [node for node in graph.nodes if not (isinstance(node, Sum) and len(node.sources) == 1)]
        if len(products) != 1 or len(set(graph.outputs)) > 1:
            return False
        # On a stated link, even a small product has much to gain in traffic.
        least = 0 if self.options.bandwidth else LEAST_TERMS
        return self._has_dense_products and product_terms(products[0]) * max(self.problem.rows) >= least

    def _objection(self) -> str | None:
        if self.options.exact:
            return "it needs scheme='ckks'"
        if self.options.backend_type is not NativeBackend:
            return "it needs backend='native'"
        if others := sorted(set(self.problem.forced.values()) - set(_names())):
            return f"it runs in coefficients, and {others} in slots"
        return "it needs the weights in the clear, or as an input" if self.options.encrypt_weights else None

    def _with_algorithm(self, budget: NoiseBudget, name: str) -> list[Candidate]:
        """Returns the candidates in which it serves all products that are not forced, on the smallest rings."""
        known, forced, security = registered(), self.problem.forced, self.options.security
        for node in budget.products:
            task = budget.task(node, _INSECURE_RING, 1, 0)
            if objection := known[forced.get(node, name)].objection_to(task):
                if node not in forced:
                    return []
                usable = [x for x in known if not known[x].objection_to(task)]
                raise NotApplicable.because(forced[node], objection, usable).at(node.names[0])
        limits = {} if security is None else MODULUS_LIMITS[security]
        rings = [Ring(*item) for item in limits.items() if item[0] <= _LARGEST_RING] or [_INSECURE_RING]
        algorithms = {node: known[forced.get(node, name)] for node in budget.products}
        by_ring = (list(self._on_ring(budget, algorithms, ring)) for ring in rings)
        return [candidate for found in islice(filter(None, by_ring), _RINGS_COMPARED) for candidate in found]

    def _on_ring(self, budget: NoiseBudget, algorithms: Mapping[Node, Any], ring: Ring) -> Iterator[Candidate]:
        orientations = max((len(own.orientations) for own in budget.products.values()), default=1)
        for orientation, limbs in product(range(orientations), range(1, _MOST_LIMBS + 1)):
            variants = {x: kind.kernels_for(budget.task(x, ring, limbs, orientation)) for x, kind in algorithms.items()}
            for number in range(max(map(len, variants.values()), default=1) * all(variants.values())):
                try:
                    kernels = {x: _boosted(own[number % len(own)]) for x, own in variants.items()}
                    yield (usual := self._candidate(budget, kernels, Setting(ring, limbs)))
                    if any(isinstance(x, CiphertextTranspose) for x in usual.estimates[0].program.operations):
                        yield self._candidate(budget, kernels, Setting(ring, limbs, three_keys=True))
                except (NoPrimes, NoConversion) as error:
                    self._mismatch = error if isinstance(error, NoConversion) else self._mismatch

    def _candidate(self, budget: NoiseBudget, kernels: Mapping[Node, Any], setting: Setting) -> Candidate:
        problem, scheduled = self.problem, schedule_in_coefficients(budget, kernels, setting)
        backend = cast(Backend, CoefficientBackend(cast(Any, scheduled.program.parameters)))
        estimates = [Estimate(problem, scheduled, backend, x, self.options.cache_bytes) for x in problem.rows]
        return Candidate(estimates, problem.rows)


def _names() -> list[str]:
    return [Blas.name, *registered(CoefficientKernel)]


def _is_compact(candidate: Candidate) -> bool:
    products = (x for x in candidate.estimates[0].program.operations if isinstance(x, MatrixProduct))
    return any(cast(CoefficientKernel, product.kernel).is_compact for product in products)


def _rank_over_many_calls(candidate: Candidate) -> Rank:
    setup = sum(work.setup_seconds for estimate in candidate.estimates for _, work, _ in estimate.works)
    return candidate.rank._replace(seconds=candidate.rank.seconds - setup * (1 - 1 / _MANY_CALLS))


def _boosted(kernel: CoefficientKernel) -> CoefficientKernel:
    """Returns the kernel with the least scale at which it is precise enough."""
    while kernel.deviation > kernel.problem.deviation:
        boosted = replace(kernel, boost=kernel.boost + 1)
        if boosted.deviation > _USEFUL_BOOST * kernel.deviation:
            raise NoPrimes
        kernel = boosted
    return kernel
