"""The choice among the algorithms for the additive schemes."""

from hemm_torch.kernels.matmul.algorithm import AdditiveAlgorithm, WholeMap
from hemm_torch.kernels.matmul.registry import NotApplicable, algorithms, registered


def additive_algorithms() -> dict[str, type[AdditiveAlgorithm]]:
    return registered(AdditiveAlgorithm)  # type: ignore[type-abstract]


def objections_to_rings() -> dict[str, str]:
    """What they say to any problem under CKKS, BFV or BGV."""
    return dict.fromkeys(additive_algorithms(), "it needs hemm.convert with scheme='elgamal' or 'paillier'")


def choose_additive(problem: WholeMap, forced: str | None = None) -> AdditiveAlgorithm:
    """The algorithm with the fewest operations, or the `forced` one."""
    known = additive_algorithms()
    objections: dict[str, str | None] = dict.fromkeys(
        algorithms(), "it needs a scheme with many values in a ciphertext"
    )
    objections |= {name: algorithm.objection(problem) for name, algorithm in known.items()}
    if forced is not None and objections[forced]:
        raise NotApplicable.among(forced, objections)
    names = [forced] if forced else [name for name in known if objections[name] is None]
    return min((known[name](problem) for name in names), key=lambda candidate: candidate.operations)
