"""Finds the values of a design whose range must be checked, and the levels that those checks need."""

from collections.abc import Hashable
from dataclasses import dataclass

from hemm_torch.compiler.layout.assignment import Assignment
from hemm_torch.compiler.levels.checks import Checks, Guard
from hemm_torch.compiler.levels.placement import Placement
from hemm_torch.compiler.levels.scaling import Scaling
from hemm_torch.compiler.problem import PlanningProblem
from hemm_torch.core import Interval
from hemm_torch.ir.graph import Node, Pointwise
from hemm_torch.kernels.bootstrap.method import BOOTSTRAP_REACH

# With two squarings the evidence bounds the Euclidean norm of the errors, which is all that such a layer passes on.
_TILES_BEFORE_A_DENSE_LAYER = 4


@dataclass(frozen=True)
class Guards:
    problem: PlanningProblem
    assignment: Assignment
    scaling: Scaling

    def checks(self, placement: Placement) -> Checks:
        """Returns the checks of polynomials, by their node, and those of bootstraps, by `(node, what is checked)`.

        A result that is computed inside its bootstrap is checked afterwards. The checks of its sources keep it from
        wrapping around into its range.
        """
        guards: dict[Hashable, tuple[Guard, int]] = {}
        read_at = dict.fromkeys(self.problem.graph.inputs, placement.top)
        choices = zip(self.problem.graph.nodes, placement.levels, placement.bootstrapped, placement.inside, strict=True)
        for node, level, bootstrapped, inside in choices:
            read_at[node] = placement.top if bootstrapped else level
            if guard := self._of_series(node):
                guards[node] = guard, level + self.scaling.constants[node].giant_levels
            for x in (*self.problem.inside[node].sources, node) if inside else [node] * bootstrapped:
                if guard := self._of_bootstrap(x):
                    guards[node, x] = guard, read_at[x] if inside else level
        return Checks.at(guards)

    def least_level(self, node: Node, *, bootstraps: bool) -> int:
        """Returns the level that the result of `node` must have for its check.

        With `bootstraps`, many checks come near the lowest level, and the base prime has no room for an unmasked one.
        """
        if (guard := self._of_series(node)) is None:
            return 0
        needed = guard.least_squarings(len(self.problem.reaches)) + 1 if bootstraps else guard.least_squarings()
        return int(needed - self.scaling.constants[node].giant_levels)

    def least_entry_level(self, node: Node) -> int:
        """Returns the level that the result of `node` must have to be checked before a bootstrap."""
        guard = self._of_bootstrap(node)
        return guard.least_squarings(max(1, len(self.problem.reaches))) + 1 if guard else 0

    def _of_series(self, node: Node) -> Guard | None:
        if not isinstance(node, Pointwise) or node not in self.problem.reaches:
            return None
        layout = self.assignment.layouts[node]
        telling = min(layout.tiles, _TILES_BEFORE_A_DENSE_LAYER) if node in self.problem.averaged else layout.tiles
        # Copies add up only in the same place of their tiles, and at least this many must share one.
        copies = -(-node.activation.copies // layout.width)
        return Guard(self.problem.series[node].giant, self.problem.reaches[node], layout.tiles, telling, copies)

    def _of_bootstrap(self, node: Node) -> Guard | None:
        ranges, tiles = self.problem.ranges, self.assignment.layouts[node].tiles
        most = BOOTSTRAP_REACH * ranges.bootstrap_bound(node)
        needed = self.problem.options.check_ranges and not ranges.is_proved(node, Interval(-most, most))
        return Guard(1, BOOTSTRAP_REACH, tiles, tiles) if needed else None
