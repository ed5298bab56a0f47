"""The contests and the sweep as Markdown."""

from collections.abc import Iterable, Sequence

from experiments.harness.tables import markdown, price_cells
from experiments.harness.units import duration
from experiments.matmul_benchmark.contest import HOPELESS, Contest
from experiments.matmul_benchmark.sweep import Point


def sweep_table(points: Sequence[Point]) -> str:
    return markdown(
        [
            {
                "Shape": str(point.case.shape),
                "Right operand": point.case.right,
                "Chosen": point.predicted.algorithm,
                "Round trip, predicted": duration(point.predicted.round_trip_seconds),
                "Over the fastest larger shape": f"{point.excess(points):.2f}",
                "Converting": duration(point.conversion_seconds),
            }
            for point in points
        ]
    )


def choice_table(contests: Iterable[Contest]) -> str:
    return markdown(
        [
            {
                "Shape": contest.case.name,
                "Chosen": contest.unforced.predicted.algorithm,
                "Round trip": duration(contest.unforced.measured.round_trip_seconds),
                "Fastest forced": contest.fastest.predicted.algorithm,
                "Its round trip": duration(contest.fastest.measured.round_trip_seconds),
                "Chosen over fastest": f"{contest.slowdown:.2f}",
                "With `bandwidth`": f"{contest.over_fastest(contest.with_bandwidth):.2f}",
                f"Skipped: predicted over {HOPELESS}× slower": ", ".join(x.algorithm for x in contest.skipped),
            }
            for contest in contests
        ]
    )


def prediction_table(contests: Iterable[Contest]) -> str:
    return markdown(
        [
            {
                "Shape": contest.case.name,
                "Algorithm": "unforced: " * (entry is contest.unforced) + entry.predicted.algorithm,
                "Ring": str(entry.predicted.ring_degree),
                "Server, predicted": duration(entry.predicted.server_seconds),
                "Server": duration(entry.measured.server_seconds),
                "Client, predicted": duration(entry.predicted.client_seconds),
                **price_cells(entry.measured),
            }
            for contest in contests
            for entry in contest.entries
        ]
    )
