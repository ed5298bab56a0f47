"""What the planner's searches share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache

from hemm_torch.compiler.layout.assignment import Assignment, LayoutContext
from hemm_torch.compiler.levels.scaling import LevelCost
from hemm_torch.compiler.parameters.chooser import ParameterChooser
from hemm_torch.compiler.problem import PlanningProblem
from hemm_torch.compiler.schedule.estimate import Candidate, Estimate
from hemm_torch.compiler.schedule.guards import Guards
from hemm_torch.compiler.schedule.slots import Design
from hemm_torch.core import HemmError, Parameters
from hemm_torch.ir.graph import Node
from hemm_torch.kernels.matmul.registry import NotApplicable


class TooDeep(HemmError):
    """No ring holds the program without bootstraps."""


class Search(ABC):
    """Finds the best candidate of one kind."""

    def __init__(self, problem: PlanningProblem, chooser: ParameterChooser) -> None:
        self.problem, self.chooser, self.options = problem, chooser, problem.options
        self.backend = cache(problem.options.backend_type)

    @abstractmethod
    def best(self, incumbent: Candidate | None) -> Candidate | None:
        """Returns its best candidate. It may return `None` instead if that cannot beat the `incumbent`."""

    def designs(self, context: LayoutContext, assignments: Iterable[Assignment]) -> list[Design]:
        """Completes the assignments and counts their levels. It raises if a layer has no kernel in any of them."""
        designs, refusal = [], None
        for assignment in assignments:
            try:
                designs.append(self._design(context.completed(assignment), assignment.level_costs))
            except NotApplicable as error:
                refusal = error
        if refusal and not designs:
            raise refusal
        return designs

    def _design(self, assignment: Assignment, costs: tuple[tuple[Node, LevelCost], ...]) -> Design:
        """Returns the design without bootstraps, which is deeper than the graph only if a range check needs that."""
        problem, scaling = self.problem, self.problem.scaling(costs)
        guards = Guards(problem, assignment, scaling)
        needed = (guards.least_level(node, bootstraps=False) + scaling.depths[node] for node in problem.reaches)
        if (spare := max(needed, default=0) - scaling.depth) > 0:
            scaling = problem.scaling(costs, spare)
        return Design(problem, assignment, scaling, scaling.leveled)

    def candidate(self, parameters: Parameters, designs: Sequence[Design], rows: Sequence[int]) -> Candidate:
        """Emits and prices the designs. Those past the numbers of `rows` are extras, for a full block."""
        programs = {x: x.scheduled(parameters, self.chooser.bounds(parameters, x.scaling)) for x in set(designs)}
        pairs = zip(designs, [*rows, *[parameters.slots] * len(designs)], strict=False)
        backend, cache_bytes = self.backend(parameters), self.options.cache_bytes
        return Candidate([Estimate(self.problem, programs[x], backend, count, cache_bytes) for x, count in pairs], rows)
