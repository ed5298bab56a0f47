"""The choice between a leveled plan and one with bootstraps."""

from collections.abc import Sequence
from functools import cache

from hemm_torch.compiler.bootstrapping.planner import BootstrapPlanner
from hemm_torch.compiler.graph import Graph
from hemm_torch.compiler.options import Options
from hemm_torch.compiler.planner import Decisions, Lower, Planner, TooDeep
from hemm_torch.compiler.ranges import Ranges
from hemm_torch.compiler.sizing import CkksSizer


def decide(
    graph: Graph,
    ranges: Ranges,
    lower: Lower,
    sizer: CkksSizer,
    options: Options,
    rows: Sequence[int],
    *,
    batched: bool,
) -> Decisions:
    lower = cache(lower)
    leveled = Planner(graph, lower, sizer, options)
    if options.bootstrap is False or not options.can_bootstrap:
        return leveled.decide(rows, batched=batched)
    bootstrapping = BootstrapPlanner(graph, ranges, lower, sizer, options, rows)
    if not options.bootstrap:
        try:
            best = leveled.decide(rows, batched=batched)
        except TooDeep:
            if bootstrapping.is_pointless:
                raise
        else:
            return (bootstrapping.could_beat(best) and bootstrapping.decide(best.seconds_for(rows))) or best
    if (found := bootstrapping.decide()) is None:
        raise bootstrapping.refusal()
    return found
