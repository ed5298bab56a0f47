"""Draw which algorithm the planner picks at which shape, for two encrypted matrices. It makes no keys."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from itertools import product

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from tqdm import tqdm

import hemm_torch as hemm
from examples.mnist.options import positive
from experiments.harness.command import new_parser, record
from experiments.harness.units import duration
from experiments.works.products import Prediction, Product, Shape

SIZES = [1, 4, 16, 64, 256]
# The labels of the axes, and the shape at a point.
PANELS: dict[tuple[str, str], Callable[[int, int], Shape]] = {
    ("m", "n = p"): lambda x, y: Shape(y, x, y),
    ("p", "n = m"): lambda x, y: Shape(y, y, x),
}


def predict(sizes: Sequence[int], backend: str) -> dict[Shape, Prediction]:
    shapes = {shape_at(x, y) for shape_at in PANELS.values() for x, y in product(sizes, repeat=2)}
    products = [Product(shape, backend=backend) for shape in sorted(shapes)]
    return {x.shape: x.predicted(x.convert()) for x in tqdm(products, desc="Planning", unit="shape", leave=False)}


def draw(predictions: Mapping[Shape, Prediction], sizes: Sequence[int], backend: str) -> Figure:
    side = 0.95 * len(sizes) + 2
    figure = Figure(figsize=(len(PANELS) * side, side), layout="constrained")
    figure.suptitle(f"Encrypted n × m times m × p on {backend}:\nthe planner's choice, and its predicted round trip")
    for axes, ((across, up), shape_at) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for (column, x), (row, y) in product(enumerate(sizes), repeat=2):
            _draw_cell(axes, column, row, predictions[shape_at(x, y)])
        ticks, limits = range(len(sizes)), (-0.5, len(sizes) - 0.5)
        axes.set(xlabel=across, xticks=ticks, xticklabels=sizes, xlim=limits)
        axes.set(ylabel=up, yticks=ticks, yticklabels=sizes, ylim=limits, frame_on=False)
    return figure


def _draw_cell(axes: Axes, column: int, row: int, prediction: Prediction) -> None:
    palette = colormaps["Set3"]
    colour = palette(hemm.algorithms().index(prediction.algorithm) % palette.N)
    axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=colour, edgecolor="white", linewidth=2))
    name = prediction.algorithm.replace("-", "-\n")
    axes.text(column, row, f"{name}\n{duration(prediction.round_trip_seconds)}", ha="center", va="center")


def parse_options() -> argparse.Namespace:
    parser = new_parser("algorithm_map", __doc__)
    add = parser.add_argument
    add("--sizes", nargs="+", type=positive, default=SIZES, metavar="N", help=f"along each axis (default: {SIZES})")
    add("--backend", choices=("native", "tenseal", "openfhe"), default="native", help="default: native")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    sizes = sorted(set(options.sizes))
    predictions = predict(sizes, options.backend)
    picture = options.output / "algorithm_map.png"
    options.output.mkdir(parents=True, exist_ok=True)
    draw(predictions, sizes, options.backend).savefig(picture, dpi=120)
    print(f"Picture: {picture}")

    runs = {str(shape): {"predicted_seconds": x.round_trip_seconds} for shape, x in predictions.items()}
    choices = {str(shape): x.algorithm for shape, x in predictions.items()}
    record("algorithm_map", options.output, runs, {"backend": options.backend, "choices": choices}, [picture])


if __name__ == "__main__":
    main()
