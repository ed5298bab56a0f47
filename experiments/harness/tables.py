"""Results as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from experiments.harness.measurement import Measurement
from experiments.harness.units import duration, precision, size
from experiments.harness.verdicts import Verdict
from experiments.harness.work import Run


def verdict_table(verdicts: Iterable[Verdict]) -> str:
    return markdown(
        [
            {
                "Work": verdict.work,
                "hemm_torch": verdict.ours,
                "Beside": verdict.peer,
                "Ratio": "" if verdict.ratio is None else f"{verdict.ratio:.1f}×",
                "Target": verdict.target,
                "Met": {True: "yes", False: "**no**", None: ""}[verdict.met],
            }
            for verdict in verdicts
        ]
    )


def cost_table(measurements: Mapping[Run, Measurement]) -> str:
    labels = dict.fromkeys((heading for run in measurements for heading in run.work.labels), "")
    return markdown([labels | run.work.labels | _cost_cells(x) for run, x in measurements.items()])


def _cost_cells(run: Measurement) -> dict[str, str]:
    return {
        "Threads": str(run.threads),
        "Server": duration(run.server_seconds),
        "Server, first call": duration(run.first_server_seconds),
        **price_cells(run),
        "Set-up": duration(run.setup_seconds),
        "Peak memory": size(run.peak_memory_bytes),
        **(network_cells(run) if run.notes.get("bootstraps") else {}),
    }


def network_cells(run: Measurement) -> dict[str, str]:
    """Returns a network's agreement with PyTorch, the time to convert it, and its plan's prediction."""
    return {
        "Same class": f"{run.agreement:.1%}",
        "Conversion": duration(run.notes["convert_seconds"]),
        "Bootstraps": str(run.notes["bootstraps"]),
        "Predicted": f"{duration(run.notes['predicted_seconds'])}, {size(run.notes['predicted_bytes'])}",
    }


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
