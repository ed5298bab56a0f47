"""Runs random small models on awkward inputs, and counts the rows that are wrong in silence."""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from tqdm import tqdm

from examples.mnist.options import positive
from experiments.harness.command import new_parser, record
from experiments.harness.tables import markdown
from experiments.random_models.trial import Outcome, run_trial

RUNS: dict[str, dict[str, Any]] = {
    "Simulated": {"backend": "simulate", "security": None},
    "Encrypted, at 128 bits": {"bootstrap": False, "batch_sizes": 32},
}


def totals(outcomes: list[Outcome]) -> dict[str, float]:
    sums = {name: sum(getattr(x, name) for x in outcomes) for name in ("awkward", "flagged", "wrong", "fresh")}
    return sums | {
        "models": len(outcomes),
        "refused": sum(x.refusal is not None for x in outcomes),
        "worst_error": max(x.worst_error for x in outcomes),
        "fresh_flagged": sum(x.fresh_flagged for x in outcomes),
    }


def main() -> None:
    parser = new_parser("random_models", __doc__)
    parser.add_argument("--models", type=positive, default=2000, metavar="N", help="simulated (default: 2000)")
    parser.add_argument("--encrypted", type=positive, default=20, metavar="N", help="really encrypted (default: 20)")
    parser.add_argument("--first-seed", type=int, default=0, metavar="N", help="default: 0")
    options, runs = parser.parse_args(), {}
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for (name, settings), count in zip(RUNS.items(), (options.models, options.encrypted), strict=True):
            outcomes, seeds = [], range(options.first_seed, options.first_seed + count)
            for x in tqdm(pool.map(partial(run_trial, **settings), seeds), name, count, mininterval=5):
                outcomes.append(x)
                if x.refusal or x.wrong:
                    print(f"Seed {x.seed}: {x.refusal or f'an error of {x.worst_error:.1%}'}", file=sys.stderr)
            runs[name] = totals(outcomes)
    rows = [
        {
            "Run": name,
            "Models": f"{run['models']:,}",
            "Refused": f"{run['refused']:,}",
            "Awkward rows": f"{run['awkward']:,}",
            "Flagged": f"{run['flagged'] / max(run['awkward'], 1):.0%}",
            "Wrong in silence": f"{run['wrong']:,}",
            "Worst error": f"{run['worst_error']:.1%}",
            "Fresh rows flagged": f"{run['fresh_flagged'] / max(run['fresh'], 1):.3%}",
        }
        for name, run in runs.items()
    ]
    print(markdown(rows))
    record("random_models", options.output, runs, {"first_seed": options.first_seed})
    if any(run["wrong"] for run in runs.values()):
        sys.exit("error: some rows were wrong in silence")
