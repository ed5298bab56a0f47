"""A measured figure beside another, or beside its target."""

from collections.abc import Iterator
from dataclasses import dataclass

from experiments.harness.measurement import Measurement
from experiments.harness.units import duration


@dataclass(frozen=True)
class Verdict:
    work: str
    ours: str
    peer: str
    ratio: float | None
    """The peer's figure over ours."""
    target: str = ""
    met: bool | None = None


def faster(work: str, ours: float, peer: str, theirs: float, factor: float | None = None) -> Verdict:
    cells = work, duration(ours), f"{duration(theirs)} ({peer})", theirs / ours
    return Verdict(*cells, f"{factor}× faster", theirs / ours >= factor) if factor else Verdict(*cells)


def compared(
    work: str, ours: Measurement, peer: str, theirs: Measurement, server: float | None = None, trip: float | None = None
) -> Iterator[Verdict]:
    """Compares the server's time and the round trip for each input, each with its target factor if it has one."""
    assert ours.threads == theirs.threads, "a ratio changes one thing"
    for part, name, factor in (("server", "server_seconds", server), ("round trip", "round_trip_seconds", trip)):
        own, other = (getattr(x, name) / x.batch_size for x in (ours, theirs))
        yield faster(f"{work}, {part}", own, peer, other, factor)
