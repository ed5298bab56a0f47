"""Measure `cnn` on one image with SEAL's keys on the native server, beside SEAL alone and the native backend alone."""

from dataclasses import asdict

import models
from examples.mnist.inputs import bundled_inputs
from experiments.command import new_parser, record
from experiments.measurement import measure_in_turns
from experiments.pipelines import Conversion, checked
from experiments.tables import markdown, price_cells, verdict_table
from experiments.units import duration
from experiments.verdicts import faster

BACKENDS = ("tenseal", "tenseal+native", "native")


def main() -> None:
    parser = new_parser("seal_keys", __doc__)
    parser.add_argument("--images", type=int, default=16, metavar="N", help="run after a warm-up (default: 16)")
    options = parser.parse_args()
    if options.images < 1:
        parser.error("--images must be at least 1")

    net = models.load("cnn")
    digits, calibration = bundled_inputs(1 + options.images)
    images = digits.images.split(1)
    pipelines = [Conversion.of(net, images[0], calibration=calibration, backend=name).with_keys() for name in BACKENDS]
    measured = zip(BACKENDS, measure_in_turns(pipelines, net, images), strict=True)
    runs = {name: checked(name, run) for name, run in measured}

    # The client converts the ciphertexts, so only the round trip includes that.
    ours, theirs = runs["tenseal+native"].round_trip_seconds, runs["tenseal"].round_trip_seconds
    verdict = faster("`cnn`, one image, encrypt + server + decrypt", ours, "`tenseal`", theirs, 5)
    rows = [
        {"Backend": f"`{name}`", "Server": duration(run.server_seconds)}
        | price_cells(run)
        | {"Set-up": duration(run.setup_seconds)}
        for name, run in runs.items()
    ]
    print(verdict_table([verdict]), markdown(rows), sep="\n\n")
    # MLflow allows no plus sign in a metric's name.
    figures = {name.replace("+", "-"): asdict(run) for name, run in runs.items()}
    record("seal_keys", options.output, figures, {"targets": [asdict(verdict)]})


if __name__ == "__main__":
    main()
