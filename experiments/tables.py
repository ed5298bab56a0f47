"""Results as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from experiments.bench import Job
from experiments.measurement import Measurement
from experiments.units import duration, precision, size
from experiments.verdicts import Verdict


def verdict_table(verdicts: Iterable[Verdict]) -> str:
    return markdown(
        [
            {
                "Work": verdict.work,
                "hemm_torch": verdict.ours,
                "Beside": verdict.peer,
                "Ratio": "" if verdict.ratio is None else f"{verdict.ratio:.1f}×",
                "Target": verdict.target,
                "Met": "yes" if verdict.met else "**no**",
            }
            for verdict in verdicts
        ]
    )


def cost_table(measurements: Mapping[Job, Measurement]) -> str:
    return markdown(
        [
            {
                **job.labels,
                "Server": duration(run.server_seconds),
                "Server, first call": duration(run.first_server_seconds),
                **price_cells(run),
                "Set-up": duration(run.setup_seconds),
                "Peak memory": size(run.peak_memory_bytes),
            }
            for job, run in measurements.items()
        ]
    )


def price_cells(run: Measurement) -> dict[str, str]:
    """What stands beside every server time, so that no cost is merely moved out of sight."""
    return {
        "Client": duration(run.client_seconds),
        "Request": size(run.request_bytes),
        "Response": size(run.response_bytes),
        "Public keys": size(run.key_bytes),
        "Precision": precision(run.precision_bits),
    }


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings), *([row.get(heading, "") for heading in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
