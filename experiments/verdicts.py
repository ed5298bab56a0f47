"""A measured figure beside its target."""

from dataclasses import dataclass

from experiments.units import duration


@dataclass(frozen=True)
class Verdict:
    work: str
    ours: str
    peer: str
    ratio: float | None  # the peer's figure over ours
    target: str
    met: bool


def faster(work: str, ours: float, peer: str, theirs: float, factor: int) -> Verdict:
    ratio = theirs / ours
    return Verdict(work, duration(ours), f"{duration(theirs)} ({peer})", ratio, f"{factor}× faster", ratio >= factor)
