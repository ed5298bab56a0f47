"""Measures the time and the memory of converting large layers, and the size of their files."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

import hemm_torch as hemm
from experiments.harness.bench import run_apart
from experiments.harness.command import exit_if_any, new_parser, record, run_rows
from experiments.harness.measurement import peak_memory_bytes
from experiments.harness.tables import markdown
from experiments.harness.units import duration, size
from experiments.harness.work import timed

CALIBRATION_ROWS = 16
LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "`Conv2d(3, 32, 3, padding=1)` on 32 × 32": (partial(nn.Conv2d, 3, 32, 3, padding=1), (3, 32, 32)),
    "`Conv2d(64, 64, 3, padding=1)` on 56 × 56": (partial(nn.Conv2d, 64, 64, 3, padding=1), (64, 56, 56)),
    "`Linear(8192, 8192)`": (partial(nn.Linear, 8192, 8192), (8192,)),
}


def measure(name: str) -> dict[str, float]:
    torch.manual_seed(0)
    layer, shape = LAYERS[name]
    net, inputs = nn.Sequential(layer(), nn.SiLU()).eval(), torch.randn(CALIBRATION_ROWS, *shape)
    model, seconds = timed(partial(hemm.convert, net, inputs[:1], calibration=inputs))
    figures = {"seconds": seconds, "peak_bytes": peak_memory_bytes()}
    with tempfile.TemporaryDirectory() as folder:
        hemm.save(model, path := Path(folder) / "model.hemm")
        figures |= {"file_bytes": path.stat().st_size, "load_seconds": timed(hemm.load, path)[1]}
    return figures | {"weight_bytes": sum(x.nbytes for x in net.parameters())}


def main() -> None:
    options = new_parser("conversion", __doc__).parse_args()
    runs, failed = run_rows(LAYERS, lambda name: [(name, run_apart(name, partial(measure, name)))])
    rows = [
        {
            "Layer, then SiLU": name,
            "Conversion": duration(run["seconds"]),
            "Peak memory": size(int(run["peak_bytes"])),
            "Weights": size(int(run["weight_bytes"])),
            "File": size(int(run["file_bytes"])),
            "Loading": duration(run["load_seconds"]),
        }
        for name, run in runs
    ]
    print(markdown(rows))
    record("conversion", options.output, dict(runs), {})
    exit_if_any(failed)
