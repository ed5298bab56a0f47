"""The contests as Markdown."""

from collections.abc import Iterable

from experiments.matmul_benchmark.contest import HOPELESS, Contest
from experiments.tables import markdown, price_cells
from experiments.units import duration


def choice_table(contests: Iterable[Contest]) -> str:
    return markdown(
        [
            {
                "Shape": str(contest.shape),
                "Chosen": contest.unforced.predicted.algorithm,
                "Round trip": duration(contest.unforced.measured.round_trip_seconds),
                "Fastest forced": contest.fastest.predicted.algorithm,
                "Its round trip": duration(contest.fastest.measured.round_trip_seconds),
                "Chosen over fastest": f"{contest.slowdown:.2f}",
                f"Skipped: predicted over {HOPELESS}× slower": ", ".join(x.algorithm for x in contest.skipped),
            }
            for contest in contests
        ]
    )


def prediction_table(contests: Iterable[Contest]) -> str:
    return markdown(
        [
            {
                "Shape": str(contest.shape),
                "Algorithm": entry.job.algorithm or f"unforced: {entry.predicted.algorithm}",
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
