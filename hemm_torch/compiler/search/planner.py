"""Compares the ways to run a graph: in coefficients, in slots, and in slots with bootstraps."""

from hemm_torch.compiler.parameters.ckks import CkksChooser
from hemm_torch.compiler.parameters.exact import AdditiveChooser, ExactChooser
from hemm_torch.compiler.problem import PlanningProblem
from hemm_torch.compiler.schedule.estimate import Candidate
from hemm_torch.compiler.search.bootstrapped import BootstrappedSearch
from hemm_torch.compiler.search.coefficients import CoefficientSearch
from hemm_torch.compiler.search.leveled import LeveledSearch
from hemm_torch.compiler.search.search import Search, TooDeep
from hemm_torch.core import HemmError, size


def choose_plan(problem: PlanningProblem) -> Candidate:
    """Returns the programs, with their parameters and keys, that rank best."""
    options, best = problem.options, None
    chooser = (AdditiveChooser if options.additive else ExactChooser if options.exact else CkksChooser)(problem)
    coefficients = CoefficientSearch(problem, chooser)
    refusal: HemmError | None = None
    searches: list[Search] = [] if options.bootstrap else [coefficients, LeveledSearch(problem, chooser)]
    if options.can_bootstrap and options.bootstrap is not False:
        searches.append(BootstrappedSearch(problem, chooser))
    for search in searches:
        try:
            found = search.best(best)
        except HemmError as error:
            # Bootstraps may mend a lack of depth, and nothing else.
            if coefficients.settled(best) is None and not isinstance(error, TooDeep):
                raise
            found, refusal = None, error
        if found and (best is None or found.rank < best.rank):
            best = found
        if found and coefficients.is_required:
            break
    if (best := coefficients.settled(best)) is None:
        raise refusal or HemmError("No parameters suit this model. Lower the precision, or leave out bootstrap=.")
    if options.max_key_bytes and best.rank.too_many_keys:
        raise HemmError(
            f"The smallest public keys that were found for this model take {size(best.backend.key_size(best.keys))}, "
            f"past max_key_bytes={options.max_key_bytes:.0f}. Raise it, or lower the precision."
        )
    return best
