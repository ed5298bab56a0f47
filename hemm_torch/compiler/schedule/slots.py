"""Emits the cipher IR for a graph in slots, once its layouts, kernels, units and levels are chosen.

%1 = linear[10, 64] %0    becomes    %1 = MatrixProduct[diagonal] %0 : slots 1 × [1 × 10], level 0
                                     %2 = AddPlain %1
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hemm_torch.backends.protocol import Backend
from hemm_torch.compiler.layout.assignment import Assignment
from hemm_torch.compiler.levels.checks import Checks
from hemm_torch.compiler.levels.placement import Placement
from hemm_torch.compiler.levels.scaling import Scaling
from hemm_torch.compiler.problem import PlanningProblem
from hemm_torch.compiler.schedule.guards import Guards
from hemm_torch.core import Parameters, Work
from hemm_torch.ir.cipher import Encoding, Program, ProgramBuilder, Type, Value
from hemm_torch.ir.evidence import RangeCheck
from hemm_torch.ir.graph import Linear, MatMul, Node, Pointwise, Sum
from hemm_torch.kernels.arithmetic import SumOfProducts, WeightedSum, emit_bias, emit_lowered
from hemm_torch.kernels.bootstrap.method import CheckRange
from hemm_torch.kernels.bootstrap.registry import bootstrapper_for
from hemm_torch.kernels.masking import emit_masked
from hemm_torch.kernels.polynomial import EvaluateSeries


class Scheduled(NamedTuple):
    program: Program
    nodes: list[Node]
    """The node that each step stands for. A bootstrap has that of the step before it."""


@dataclass(frozen=True, eq=False)
class Design:
    """All choices for one packing, but for the parameters."""

    problem: PlanningProblem
    assignment: Assignment
    scaling: Scaling
    placement: Placement

    def scheduled(self, parameters: Parameters, bounds: Sequence[float] = ()) -> Scheduled:
        graph, placement = self.problem.graph, self.placement
        builder = ProgramBuilder(parameters, encrypts_weights=self.problem.options.encrypt_weights)
        values = {node: builder.input(self._type(builder, node, placement.top)) for node in graph.inputs}
        bootstrapper, (checks, limit), nodes = bootstrapper_for(parameters), self.checks.resolved(parameters), []
        results, bounds_of = dict(values), dict(zip(graph.outputs, bounds, strict=False))
        for node, level, bootstrapped in zip(graph.nodes, placement.levels, placement.bootstrapped, strict=True):
            builder.begin(node.names[0])
            x = self._emit(builder, node, [values[source] for source in node.sources], level, checks.get(node))
            values[node] = results[node] = x
            if node in bounds_of:
                results[node] = emit_masked(builder, x, self.problem.shown[node], bounds_of[node])
            if bootstrapped and bootstrapper:
                builder.begin(node.names[0])
                if check := checks.get((node, "bootstrap")):
                    x = builder.emit(CheckRange, [x], x.type, self.bound(node), check=check)
                values[node] = bootstrapper.emit(builder, x, self.bound(node))
            nodes += [node] * (1 + bootstrapped)
        return Scheduled(builder.finish([results[node] for node in graph.outputs], bounds, limit), nodes)

    @property
    def guards(self) -> Guards:
        return Guards(self.problem, self.assignment, self.scaling)

    @cached_property
    def checks(self) -> Checks:
        return self.guards.checks(self.placement)

    def bound(self, node: Node) -> float:
        """Returns the largest magnitude that the slots of a node may have."""
        return self.problem.ranges.allowed[node].magnitude / self.scaling.units[node]

    def work(self, node: Node, backend: Backend) -> Work:
        """Returns the work of one node alone, from the level of its highest source, wherever it is placed."""
        builder = ProgramBuilder(backend.parameters, encrypts_weights=self.problem.options.encrypt_weights)
        needs, work = self.scaling.needs[node], Work()
        sources = [builder.input(self._type(builder, x, need)) for x, need in zip(node.sources, needs, strict=True)]
        self._emit(builder, node, sources, 0)
        for operation in builder.operations:
            own = operation.work(backend, self.assignment.lanes)
            work.include(own, max(needs) - operation.result.type.level - own.depth)
        return work

    def _type(self, builder: ProgramBuilder, node: Node, level: int) -> Type:
        encoding = Encoding.CLEAR if node in self.problem.clear_inputs else Encoding.SLOTS
        return builder.slots(self.assignment.layouts[node], level, self.scaling.units[node] * node.unit, encoding)

    def _emit(
        self, builder: ProgramBuilder, node: Node, sources: list[Value], level: int, check: RangeCheck | None = None
    ) -> Value:
        own, constants = self._type(builder, node, level), self.scaling.constants[node]
        match node:
            case MatMul():
                call = self.assignment.calls[node]
                return call.emit(builder, sources, (node.left, node.right), level, own.unit, constants)
            case Pointwise():
                x = emit_lowered(builder, sources[0], level + constants.depth)
                function = node.activation.function
                return builder.emit(EvaluateSeries, [x], own, constants, node.exact, function, check=check)
            case Linear():
                x = self.assignment.calls[node].emit(builder, sources, (node.groups[None], constants), level, own.unit)
            case Sum():
                x = builder.emit(WeightedSum, sources, own, constants)
            case _:
                return builder.emit(SumOfProducts, sources, own, constants)
        return emit_bias(builder, x, node.bias / self.scaling.units[node])
