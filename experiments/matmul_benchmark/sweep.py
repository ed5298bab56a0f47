"""Convert lone products of all sizes, to find cliffs in the time of converting or of running them. It makes no keys."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from operator import ge

from experiments.works.products import Prediction, Product


@dataclass(frozen=True)
class Point:
    case: Product
    predicted: Prediction
    conversion_seconds: float

    @classmethod
    def at(cls, case: Product) -> "Point":
        print(f"Converting {case.name}", file=sys.stderr)
        conversion = case.convert()
        return cls(case, case.predicted(conversion), conversion.seconds)

    def fastest_cover(self, points: Sequence["Point"]) -> "Point":
        """Returns the fastest product that this one could be padded to. If that is much faster, here is a cliff."""
        alike = (x for x in points if x.case.right == self.case.right and all(map(ge, x.case.shape, self.case.shape)))
        return min(alike, key=lambda x: x.predicted.round_trip_seconds)

    def excess(self, points: Sequence["Point"]) -> float:
        return self.predicted.round_trip_seconds / self.fastest_cover(points).predicted.round_trip_seconds
