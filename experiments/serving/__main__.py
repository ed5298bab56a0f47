"""Measure `cnn` behind the HTTP server, on loopback: one client, a crowd, a restart, and the health route."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

import torch

import hemm_torch as hemm
import models
from examples.mnist.inputs import bundled_inputs
from examples.mnist.options import positive
from experiments.harness.command import new_parser, record
from experiments.harness.tables import verdict_table
from experiments.harness.units import duration, size
from experiments.harness.verdicts import Verdict
from experiments.serving import long_calls, trials
from experiments.serving.process import server_process

PRECISION = 10
LEVEL_MEMORY_GROWTH = 1.05
DIGITS_FOR_SEAL = 8


def main() -> None:
    parser = new_parser("serving", __doc__)
    parser.add_argument("--clients", type=positive, default=8, metavar="N", help="at once (default: 8)")
    parser.add_argument("--requests", type=positive, default=100, metavar="N", help="of each client (default: 100)")
    parser.add_argument("--long", action="store_true", help="add calls that bootstrap, which take six minutes")
    options = parser.parse_args()
    if options.requests < 2:
        parser.error("--requests must be at least 2")

    net = models.load("cnn").requires_grad_(False)
    digits, calibration = bundled_inputs(options.requests)
    images = digits.images.split(1)
    model = hemm.convert(net, images[0], calibration=calibration, precision=PRECISION)
    work = trials.Work(net, model, images, 2**-PRECISION * float(net(calibration).abs().max()))
    with server_process(model) as server:
        runs = {"latency": trials.latency(work, server)}
        remotes = [hemm.connect(server.url) for _ in range(options.clients)]
        runs["crowd"] = trials.crowd(work, server, remotes)
        runs["restart"] = trials.restart(work, server, remotes)
    with server_process(hemm.convert(net, images[0], calibration=calibration, backend="tenseal")) as server:
        runs["health"] = trials.health(server, torch.cat(images[:DIGITS_FOR_SEAL]))

    verdicts = list(judged(runs))
    if options.long:
        runs["long"] = long_calls.long_calls()
        verdicts += long_calls.judged(dict(runs["long"]))
    print(verdict_table(verdicts))
    record("serving", options.output, runs, {"targets": [asdict(verdict) for verdict in verdicts]})


def judged(runs: Mapping[str, trials.Figures]) -> Iterator[Verdict]:
    one, crowd, restart, health = (runs[name] for name in ("latency", "crowd", "restart", "health"))
    http, local = one["http_seconds"], one["in_process_seconds"]
    work, beside = "`cnn`, one image, encrypt + HTTP + server + decrypt", f"{duration(local)} (one process)"
    yield Verdict(work, duration(http), beside, local / http, "at most 1.3× the time", http <= 1.3 * local)
    for name, limit in [("request", 500_000), ("response", 150_000)]:
        found = int(one[f"{name}_bytes"])
        yield Verdict(f"Its {name}", size(found), "", None, f"under {size(limit)}", found < limit)

    work, right = f"{restart['clients']} clients at once", f"{crowd['right']} of {crowd['requests']} right"
    refused = f"{crowd['refused']} of {crowd['malformed']} malformed ones refused"
    met = (crowd["right"], crowd["refused"]) == (crowd["requests"], crowd["malformed"])
    yield Verdict(work, right, refused, None, "all", met)
    early, late = int(crowd["memory_bytes_after_a_quarter"]), int(crowd["memory_bytes_at_the_end"])
    beside, met = f"{size(early)} (after a quarter)", late <= LEVEL_MEMORY_GROWTH * early
    yield Verdict("The server's memory at their end", size(late), beside, None, "level", met)

    right, uploads = f"{restart['right']} of {restart['clients']} right", f"{restart['uploads']} uploads of keys"
    met = restart["right"] == restart["clients"] and not restart["uploads"]
    yield Verdict("The server killed and restarted", right, uploads, None, "no new keys", met)

    longest, call = health["longest_seconds"], f"{duration(health['call_seconds'])} (the call)"
    yield Verdict("The slowest `/health` while SEAL computes", duration(longest), call, None, "under 1 s", longest < 1)


if __name__ == "__main__":
    main()
