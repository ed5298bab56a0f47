"""Times a transformer's feed-forward block on 128 rows, beside each of its two products alone.

It needs only what the first release had, so that the same file can time that release too.
"""

from functools import partial

import torch
from torch import Tensor, nn

from experiments.bench import run_apart
from experiments.command import exit_if_any, new_parser, record, run_rows
from experiments.measurement import Measurement, measure
from experiments.pipelines import Conversion, checked
from experiments.tables import markdown
from experiments.units import duration, precision, size

ROWS, WIDTH, HIDDEN = 128, 768, 3072
_CALLS = 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.down(self.up(x).square()))


def measure_part(name: str) -> Measurement:
    """`name` is "up" or "down" for one product, or "block"."""
    torch.manual_seed(0)
    block = Block().eval()
    net, batches = getattr(block, name, block), torch.randn(_CALLS, ROWS, HIDDEN if name == "down" else WIDTH)
    pipeline = Conversion.of(net, batches[0], calibration=batches.flatten(0, 1)).with_keys()
    return checked(name, measure(pipeline, net, list(batches)))


def main() -> None:
    options = new_parser("feed_forward", __doc__).parse_args()
    runs, failed = run_rows(["block", "up", "down"], lambda x: [(x, run_apart(x, partial(measure_part, x)))])
    rows = [
        {
            "Work": name,
            "Server": duration(run.server_seconds),
            "Client": duration(run.client_seconds),
            "Up; down": f"{size(run.request_bytes)}; {size(run.response_bytes)}",
            "Keys": size(run.key_bytes),
            "Precision": precision(run.precision_bits),
            "Peak memory": size(run.peak_memory_bytes),
        }
        for name, run in runs
    ]
    print(markdown(rows))
    seconds = {name: run.server_seconds for name, run in runs}
    if not failed:
        print(f"\nThe block takes {seconds['block'] / (seconds['up'] + seconds['down']):.1f} times its two products.")
    record("feed_forward", options.output, {"server_seconds": seconds}, {"rows": ROWS})
    exit_if_any(failed)


if __name__ == "__main__":
    main()
