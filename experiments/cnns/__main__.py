"""Converts real CNNs, and compares each with PyTorch on a photo: emulated, or really encrypted."""

from functools import partial

import torch

import hemm_torch as hemm
from examples.mnist.inference import Costs
from examples.round_trip import round_trip
from experiments.bench import run_apart
from experiments.cnns.networks import WORKS
from experiments.command import exit_if_any, new_parser, record, run_rows
from experiments.measurement import peak_memory_bytes, timed
from experiments.tables import markdown
from experiments.units import duration, size


@torch.no_grad()
def measure(name: str, encrypted: bool) -> dict[str, float]:
    net, calibration, image = WORKS[name]()
    model, seconds = timed(partial(hemm.convert, net, image, calibration=calibration))
    plan, costs, expected = model.plan, Costs(), net(image)
    figures = {"convert_seconds": seconds, "convert_bytes": peak_memory_bytes(), "key_bytes": plan.key_bytes}
    figures |= {"predicted_seconds": sum(step.seconds for step in plan.steps), "predicted_bytes": plan.peak_bytes or 0}
    result = round_trip(model, hemm.Client(model.spec), image, costs) if encrypted else model.emulate(image)
    figures["error"] = float((result - expected).abs().max() / expected.abs().max())
    figures["agreement"] = float((result.argmax(1) == expected.argmax(1)).double().mean())
    return figures | costs.as_metrics("run") | {"peak_bytes": peak_memory_bytes()}


def row(name: str, run: dict[str, float]) -> dict[str, str]:
    cells = {
        "Network": f"`{name}`",
        "Conversion": f"{duration(run['convert_seconds'])}, {size(int(run['convert_bytes']))}",
        "Predicted": f"{duration(run['predicted_seconds'])}, {size(int(run['predicted_bytes']))}",
        "Public keys": size(int(run["key_bytes"])),
        "Error": f"{run['error']:.2%}",
        "Same class": f"{run['agreement']:.1%}",
    }
    if "run/server_seconds" in run:
        cells["Server"] = f"{duration(run['run/server_seconds'])}, {size(int(run['peak_bytes']))}"
        cells["Client"] = duration(run["run/encrypt_seconds"] + run["run/decrypt_seconds"])
        cells["Up; down"] = "; ".join(size(int(run[f"run/{x}_bytes"])) for x in ("request", "response"))
    return cells


def main() -> None:
    parser = new_parser("cnns", __doc__)
    parser.add_argument("--rows", nargs="+", choices=WORKS, default=list(WORKS), help="default: all")
    parser.add_argument("--encrypted", action="store_true", help="run each for real, which takes up to an hour")
    options = parser.parse_args()
    runs, failed = run_rows(options.rows, lambda x: [(x, run_apart(x, partial(measure, x, options.encrypted)))])
    print(markdown([row(*pair) for pair in runs]))
    record("cnns", options.output, dict(runs), {"encrypted": options.encrypted})
    exit_if_any(failed)


if __name__ == "__main__":
    main()
