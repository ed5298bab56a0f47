"""Converts real CNNs, and compares each with PyTorch on a photo: emulated, or really encrypted."""

from functools import partial

from experiments.bench import run_apart
from experiments.cnns.networks import WORKS
from experiments.cnns.trial import measure
from experiments.command import exit_if_any, new_parser, record, run_rows
from experiments.tables import markdown
from experiments.units import duration, size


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
