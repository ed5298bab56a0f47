"""Plans a model that is one large product in a coefficient format. Its noise has a closed form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hemm_torch.backends.coefficients.basis import magnitude
from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.compiler.graph import Linear
from hemm_torch.compiler.options import Options
from hemm_torch.compiler.packing import MAX_KEY_BYTES
from hemm_torch.compiler.plan import Plan, Schedule, Step
from hemm_torch.compiler.planner import forced_algorithms
from hemm_torch.compiler.product_executor import Preparations, ProductExecutor
from hemm_torch.compiler.ranges import LARGEST, Interval
from hemm_torch.compiler.single_product import SingleProduct
from hemm_torch.compiler.spec import InputSpec, ProductSpec
from hemm_torch.compiler.verification import Captured
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Floats
from hemm_torch.kernels.matmul.algorithm import Shape
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientAlgorithm
from hemm_torch.kernels.matmul.blas.choice import ALGORITHMS, candidates
from hemm_torch.kernels.matmul.blas.problem import Factor, Problem
from hemm_torch.kernels.matmul.grids.pool import Side
from hemm_torch.kernels.matmul.registry import ON_COEFFICIENTS, NotApplicable
from hemm_torch.tensor.matrix_store import Layout

# A smaller product has milliseconds to gain, and its result in slots takes further operations.
LEAST_TERMS = 2**22
# Slots take no less for each term of a product, with a plaintext and with a ciphertext.
_SLOT_SECONDS = (0.5e-9, 5e-9)
_NOISE_SAFETY = 8
# The modulus spans this many times the proved bound, so that a damaged ciphertext shows.
_SPAN = 2.25
_NOT_SINGLE = "it needs a model that is one product of its inputs, or of an input and weights"


def plan_product(
    captured: Captured, inputs: list[Floats], margin: float, rows: Sequence[int], options: Options
) -> ProductPlanner | None:
    """`None` if the model is for slots alone."""
    graph = captured.graph
    forced = sorted(set(forced_algorithms(graph, options.algorithm).values()))
    objection = _objection(options)
    if objection or not set(forced) <= set(ALGORITHMS) or not (product := SingleProduct.of(graph)):
        for name in (name for name in forced if name in ON_COEFFICIENTS):
            error = NotApplicable(f"The {name!r} algorithm does not apply: {objection or _NOT_SINGLE}. Leave it out.")
            error.objection = objection or _NOT_SINGLE
            raise error
        return None
    planner = ProductPlanner(captured, product, inputs, margin, rows, options, forced[0] if forced else None)
    is_sparse = any(isinstance(node, Linear) and not node.is_dense for node in graph.nodes)
    return planner if planner.is_required or (planner.terms(max(rows)) >= LEAST_TERMS and not is_sparse) else None


def _objection(options: Options) -> str | None:
    if options.exact:
        return "it needs scheme='ckks'"
    if options.backend_type is not NativeBackend:
        return "it needs backend='native'"
    return "it needs the weights in the clear, or as an input" if options.encrypt_weights else None


@dataclass(frozen=True)
class ProductPlanner:
    captured: Captured
    product: SingleProduct
    inputs: list[Floats]
    margin: float
    rows: Sequence[int]
    """The sizes to tune for."""
    options: Options
    forced: str | None

    @property
    def is_required(self) -> bool:
        """Whether slots do not offer the forced algorithm."""
        return self.forced in ON_COEFFICIENTS or (self.forced is not None and self.product.weights is None)

    @property
    def seconds(self) -> float:
        """Predicted for all sizes together, the client's part included."""
        chosen = self._algorithm
        return self._seconds(chosen) if chosen and chosen.key_bytes <= MAX_KEY_BYTES else math.inf

    @property
    def surely_wins(self) -> bool:
        """Planning slots for a large product takes long, and is spared if they cannot be faster."""
        least = sum(map(self.terms, self.rows)) * _SLOT_SECONDS[self._problem.both_encrypted]
        return self.is_required or self.seconds < least

    def terms(self, rows: int) -> int:
        return math.prod(self.product.result.shape(rows)) * self._inner

    def executor(self) -> ProductExecutor:
        options, interface, algorithm = self.options, self.captured.interface, self._algorithm
        if algorithm is None:
            raise HemmError(
                f"{self.product.names[0]}: no parameters of {self.forced!r} give precision={options.precision} at "
                f"security={options.security}. Lower the precision or the margin, or leave the algorithm out."
            )
        product = self.product.mirrored() if algorithm.problem.mirrored else self.product
        uses = [
            (x.position, Layout(x.window, y)) for x, y in zip(product.sources, algorithm.formats, strict=False) if y
        ]
        spec = ProductSpec(
            NativeBackend.name,
            algorithm.parameters,
            KeyRequest(),
            bound=None,
            signature=interface.signature,
            inputs={
                key: InputSpec(arrangement, allowed, 1.0, None)
                for (key, arrangement), allowed in zip(interface.encrypted.items(), self._allowed, strict=False)
            },
            layouts={
                key: tuple(layout for position, layout in uses if position == own)
                for own, key in enumerate(interface.encrypted)
            },
        )
        schedules = [self._schedule(algorithm, rows) for rows in self.rows]
        return ProductExecutor(
            interface,
            spec,
            Plan(spec.backend, spec.parameters, schedules, algorithm.automorphism_keys, algorithm.key_bytes),
            self._allowed[len(interface.encrypted) :],
            {key: self.captured.example[key].dtype for key in interface.signature.plain},
            product,
            algorithm,
            self._bound,
            Gemm(options.gemm_device),
            Preparations(options.cache_bytes),
        )

    @cached_property
    def _algorithm(self) -> CoefficientAlgorithm | None:
        """The fastest, of those whose keys are within the limit if any are."""
        problem = self._problem
        objections = {name: kind.objection(problem) for name, kind in ALGORITHMS.items()}
        if self.forced and objections[self.forced]:
            raise NotApplicable.among(self.forced, objections).at(self.product.names[0])
        names = [self.forced] if self.forced else [name for name in ALGORITHMS if not objections[name]]
        found = (x for name in names for x in candidates(ALGORITHMS[name], problem, self.options.security))
        return min(found, key=lambda x: (x.key_bytes > MAX_KEY_BYTES, self._seconds(x)), default=None)

    def _seconds(self, algorithm: CoefficientAlgorithm) -> float:
        sizes = (self._sizes(algorithm, rows) for rows in self.rows)
        return sum(count * algorithm.total_seconds(n) for count, n in sizes)

    def _sizes(self, algorithm: CoefficientAlgorithm, rows: int) -> tuple[int, int]:
        """How many products there are, and their n."""
        count, n, p = self.product.result.shape(rows)
        return count, p if algorithm.problem.mirrored else n

    def _schedule(self, algorithm: CoefficientAlgorithm, rows: int) -> Schedule:
        product = self.product
        lanes = rows if product.result.joins_rows else 1
        count, n = self._sizes(algorithm, lanes)
        cost, traffic = algorithm.cost(n), algorithm.traffic(n)
        _, height, width = product.result.shape(1)
        layer = (product.sources[0].window.features, product.result.features)
        step = Step(
            name=product.names[0],
            folded=product.names[1:],
            shape=(count, height, self._inner, width) if product.weights is None else layer,
            algorithm=algorithm.name,
            degree=None,
            layout=str(algorithm),
            levels=(1, 0),
            counts=cost.counts * count,
            seconds=count * cost.seconds,
            range=Interval(-self._bound, self._bound),
            proved=True,
        )
        return Schedule(
            lanes, [step], count * traffic.client_seconds, count * traffic.bytes_up, count * traffic.bytes_down
        )

    @property
    def _inner(self) -> int:
        return self.product.sources[0].window.shape(1)[2]

    @cached_property
    def _problem(self) -> Problem:
        product, encrypted = self.product, len(self.captured.interface.encrypted)
        left, right = product.factors(self.inputs)
        sides = [Side.ENCRYPTED if x.position < encrypted else Side.INPUT for x in product.sources] + [Side.WEIGHTS]
        largest = [self._allowed[x.position].magnitude for x in product.sources] + [magnitude(right) or 1.0]
        squares = (np.einsum("kij,kij->ki", left, left), np.einsum("kij,kij->kj", right, right))
        first, second = (
            Factor(side, most, max(most, math.sqrt(square.max())))
            for side, most, square in zip(sides, largest, squares, strict=False)
        )
        _, n, p = product.result.shape(max(self.rows))
        span, deviation = _SPAN * self._bound, self._tolerated / _NOISE_SAFETY
        unit = abs(product.factor)
        return Problem(Shape(n, self._inner, p), first, second, span / unit, deviation / unit, self.options.rlwe_only)

    @cached_property
    def _allowed(self) -> list[Interval]:
        """For each input. A plain one may take either sign."""
        encrypted = len(self.captured.interface.encrypted)
        seen = [Interval(float(rows.min()), float(rows.max())) for rows in self.inputs]
        seen[encrypted:] = [Interval(-x.magnitude, x.magnitude) for x in seen[encrypted:]]
        if not (largest := max(x.magnitude for x in seen)) < LARGEST:
            raise HemmError(f"An input reaches {largest:.3g} on the calibration inputs. Scale the values down.")
        return [interval.widened(self.margin) for interval in seen]

    @cached_property
    def _tolerated(self) -> float:
        """The error that `precision` allows."""
        values = self.product.evaluate(self.inputs)
        peaks = np.maximum(values.max(0), -values.min(0))
        largest = min(float(peaks[output.columns].max()) or 1.0 for output in self.captured.interface.outputs)
        return float(largest * 2.0**-self.options.precision)

    @cached_property
    def _bound(self) -> float:
        """No allowed inputs give a larger result, so none overflows."""
        product = self.product
        terms = self._inner if product.weights is None else float(np.abs(product.weights).sum(0).max())
        terms *= math.prod(self._allowed[source.position].magnitude for source in product.sources)
        proved = abs(product.factor) * terms + magnitude(product.bias) + self._tolerated
        if not proved < LARGEST:
            raise HemmError(f"{product.names[0]} may reach {proved:.3g}. Scale the values down.")
        return Interval(-proved, proved).widened(0.02).high
