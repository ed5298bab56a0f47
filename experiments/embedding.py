"""Embeds an encrypted sentence with a pretrained `SentenceTransformer`, unchanged, and compares with PyTorch."""

from experiments.harness.bench import Bench
from experiments.harness.command import new_parser, report, run_rows
from experiments.works.transformers import Embedding


def main() -> None:
    parser, bench = new_parser("embedding", __doc__), Bench()
    parser.add_argument("sentence", nargs="?", default="My doctor has asked me to come back for a second scan.")
    options = parser.parse_args()
    _, failed = run_rows([Embedding(options.sentence)], bench.measure)
    report("embedding", options.output, bench, failed=failed)
