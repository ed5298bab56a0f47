"""Runs one experiment. Each saves its results as JSON and logs them to MLflow, and lists its own flags with --help."""

import argparse
import sys
from importlib import import_module

EXPERIMENTS = {
    "headline": "the headline works beside their peers, into the performance page",
    "mnist_benchmark": "the MNIST networks beside Orion and TenSEAL",
    "matmul_benchmark": "encrypted products, their chains, and the planner's choice",
    "blas_tables": "large products, beside the BLAS paper's tables",
    "paper_tables": "the tables of the bicyclic and SMMHE papers",
    "additive_tables": "the additive schemes, beside their paper's tables",
    "algorithm_map": "a picture of the planner's choice at each shape",
    "bootstrap_benchmark": "one bootstrap, beside OpenFHE's",
    "seal_keys": "SEAL's keys on the native server",
    "cnns": "ResNets, MobileNetV3, EfficientNet and a U-Net",
    "deep_network": "an MNIST network that bootstraps",
    "embedding": "a pretrained SentenceTransformer",
    "feed_forward": "a feed-forward block, beside its two products",
    "nonlinear_layers": "softmax, layer norm and GELU on real inputs",
    "sentiment": "DistilBERT's plan against PyTorch on many sentences",
    "hybrid": "hybrid language models through a throttled link",
    "conversion": "the time and memory of converting large layers",
    "range_checks": "what the evidence of range costs",
    "random_models": "whether any row of random models is wrong in silence",
    "operators": "PyTorch's own samples of every operator",
    "serving": "the HTTP server",
    "ray_scaling": "a batch and a product on Ray",
    "gpu": "the tests and benchmarks on a GPU",
}


def main() -> None:
    listing = "\n".join(f"  {name:21}{summary}" for name, summary in EXPERIMENTS.items())
    parser = argparse.ArgumentParser(
        prog="python -m experiments",
        usage="%(prog)s NAME [FLAGS]",
        description=__doc__,
        epilog=f"experiments:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=EXPERIMENTS, metavar="NAME", help="one of those below")
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).name
    del sys.argv[1]
    module = import_module(f"experiments.{name}")
    (import_module(f"experiments.{name}.__main__") if hasattr(module, "__path__") else module).main()


if __name__ == "__main__":
    main()
