"""Measure softmax, layer norm and GELU on what pretrained encoders give them.

Each layer is calibrated on the first sentences. It is then emulated on all the others, and run encrypted on some of
those, among them the ones with the most extreme values.
"""

import argparse
import sys
import time
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

import torch

import hemm_torch as hemm
from examples.tracking import tracked
from experiments.harness.command import new_parser, record
from experiments.harness.tables import markdown
from experiments.harness.units import duration
from experiments.layer_inputs import KINDS, Layer, layers_of

MODELS = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
TARGET = 0.01
# Sentences that calibration has not seen need some of the target to spare.
TOLERANCE = 0.004
PRECISION = 7


@dataclass(frozen=True)
class Result:
    low: float
    high: float
    depth: int
    ring_degree: int
    scale_bits: int
    emulated_error: float
    encrypted_error: float
    server_seconds: float


def parse_options() -> argparse.Namespace:
    parser = new_parser("nonlinear_layers", __doc__)
    add = parser.add_argument
    default = Path(__file__).with_name("sentences.txt")
    add("--sentences", type=Path, default=default, metavar="FILE", help="one to a line, up to a tab if there is one")
    add("--limit", type=int, default=300, help="the most sentences to read; two thirds calibrate (default: 300)")
    add("--encrypted", type=int, default=5, help="how many sentences run encrypted (default: 5)")
    add("--tokens", type=int, default=32, help="what sentences are cut or padded to (default: 32)")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    add("--every-layer", action="store_true", help="not only the one of each kind with the widest range")
    return parser.parse_args()


def hardest(layer: Layer, unseen: slice, count: int) -> torch.Tensor:
    """Sentences with the highest and the lowest values, in turn."""
    lows, highs = layer.measure[unseen].aminmax(dim=1)
    ranked = torch.stack([highs.argsort(descending=True), lows.argsort()], 1).flatten().tolist()
    return torch.tensor(list(dict.fromkeys(ranked))[:count]) + int(unseen.start)


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Rounded, as it is logged and the noise of a decrypted value can reveal the key."""
    return round(float((actual - expected).abs().max() / expected.abs().max()), 4)


@torch.no_grad()
def measure(layer: Layer, encrypted: int) -> Result:
    split = 2 * len(layer.values) // 3
    unseen = slice(split, None)
    chosen = hardest(layer, unseen, encrypted)
    model = hemm.convert(
        layer.function,
        layer.example(torch.arange(len(chosen))),
        calibration=[layer.inputs(slice(split))],
        tolerance=TOLERANCE,
        precision=PRECISION,
        cache_bytes=0,  # The model runs once.
    )
    emulated = error(model.emulate(*layer.inputs(unseen)), layer.function(*layer.inputs(unseen)))

    client = hemm.Client(model.spec)
    request = client.encrypt(*layer.inputs(chosen))
    start = time.perf_counter()
    response = model(*request)
    seconds = time.perf_counter() - start

    parameters = model.plan.parameters
    return Result(
        float(layer.measure.min()),
        float(layer.measure.max()),
        parameters.depth,
        parameters.ring_degree,
        parameters.scale_bits,
        emulated,
        error(client.decrypt(response), layer.function(*layer.inputs(chosen))),
        seconds,
    )


def table(results: dict[str, Result]) -> str:
    return markdown(
        [
            {
                "Layer": name,
                "Range": f"{result.low:.3g} to {result.high:.4g}",
                "Depth": str(result.depth),
                "Ring": str(result.ring_degree),
                "Scale bits": str(result.scale_bits),
                "Error, emulated": f"{result.emulated_error:.2%}",
                "Error, encrypted": f"{result.encrypted_error:.2%}",
                "Server": duration(result.server_seconds),
                "Met": "yes" if max(result.emulated_error, result.encrypted_error) < TARGET else "**no**",
            }
            for name, result in results.items()
        ]
    )


def main() -> None:
    options = parse_options()
    lines = options.sentences.read_text(encoding="utf-8").splitlines()
    sentences = [line.split("\t")[0] for line in lines if line.strip()][: options.limit]
    results, refusals = {}, []
    for model, kind in product(options.models, options.kinds):
        for layer in layers_of(MODELS[model], kind, sentences, options.tokens, widest=not options.every_layer):
            name = f"{model} {kind} {layer.number}"
            print(f"Measuring {name}", file=sys.stderr)
            try:
                with tracked("nonlinear-layers", options.output, name):
                    results[name] = measure(layer, options.encrypted)
            except hemm.HemmError as refusal:  # the other layers are still worth having
                refusals.append(f"error: {name}: {refusal}")
    if results:
        print(table(results))
        settings = {"sentences": len(sentences), "encrypted": options.encrypted, "tokens": options.tokens}
        record("nonlinear_layers", options.output, {name: asdict(x) for name, x in results.items()}, settings)
    if refusals:
        sys.exit("\n".join(refusals))


if __name__ == "__main__":
    main()
