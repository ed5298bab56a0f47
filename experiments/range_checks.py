"""Measures what the evidence of range costs: each network with and without it, in turns."""

from dataclasses import asdict
from functools import partial

import torch

import models
from examples.mnist.inputs import BUNDLED_DIGITS_TO_CLASSIFY, bundled_inputs
from experiments.bench import run_apart
from experiments.command import exit_if_any, new_parser, record, run_rows
from experiments.measurement import Measurement, measure_in_turns
from experiments.pipelines import Conversion
from experiments.tables import markdown
from experiments.units import duration, size

WORKS = [("cnn", 1, 100), ("mlp", 1, 100), ("mlp", 64, 40), ("mlp", 4096, 6), ("vit", 16, 4)]
"""The network, its batch size, and the number of calls."""


def measure(name: str, batch_size: int, calls: int) -> list[Measurement]:
    """Returns the measurements without the evidence, and with it."""
    net, (digits, calibration) = models.load(name), bundled_inputs(BUNDLED_DIGITS_TO_CLASSIFY)
    # The calibration's own digits fill a large batch, since one outlier would end the run.
    images = digits.images if batch_size * calls <= len(digits) else calibration
    batches = images[torch.arange(batch_size * calls) % len(images)].split(batch_size)
    options = {"calibration": calibration} | ({"cache_bytes": 0} if name == "vit" else {})
    pipelines = [Conversion.of(net, batches[0], check_ranges=flag, **options).with_keys() for flag in (False, True)]
    return measure_in_turns(pipelines, net, batches)


def main() -> None:
    parser = new_parser("range_checks", __doc__)
    parser.add_argument("--only", default="", metavar="NAME", help="just this network")
    options = parser.parse_args()
    works = {f"`{work[0]}`, {work[1]:,}": work for work in WORKS if options.only in work[0]}
    runs, failed = run_rows(works, lambda name: [(name, run_apart(name, partial(measure, *works[name])))])
    rows = [
        {
            "Network, digits": name,
            "Server": f"{duration(bare.server_seconds)}; {duration(checked.server_seconds)}",
            "Ratio": f"{checked.server_seconds / bare.server_seconds:.2f}",
            "Client": f"{duration(bare.client_seconds)}; {duration(checked.client_seconds)}",
            "Request": f"{size(bare.request_bytes)}; {size(checked.request_bytes)}",
            "Response": f"{size(bare.response_bytes)}; {size(checked.response_bytes)}",
            "Keys": f"{size(bare.key_bytes)}; {size(checked.key_bytes)}",
        }
        for name, (bare, checked) in runs
    ]
    print(f"Each pair is without the evidence; and with it.\n\n{markdown(rows)}")
    kinds = ("unchecked", "checked")
    figures = {f"{name}/{kind}": asdict(run) for name, pair in runs for kind, run in zip(kinds, pair, strict=True)}
    record("range_checks", options.output, figures, {})
    exit_if_any(failed)


if __name__ == "__main__":
    main()
