"""A large batch and a large product on a local Ray cluster, and how many workers their compute and bytes can feed."""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

import hemm_torch as hemm
import models
from examples.mnist.inputs import BUNDLED_DIGITS_TO_CLASSIFY, bundled_inputs
from examples.mnist.options import positive
from experiments.harness.command import exit_if_any, new_parser, record, run_rows
from experiments.harness.measurement import WorkFailedError, precision_bits
from experiments.harness.tables import markdown
from experiments.harness.units import duration, precision, size
from experiments.harness.work import PROMISED_BITS

GIGABITS = (1, 10, 100)


@dataclass(frozen=True)
class Result:
    """Of one call. Without workers it ran in this process, on one thread as each worker has."""

    seconds: float
    precision_bits: int
    tasks: float = 0
    worker_seconds: float = 0
    driver_seconds: float = 0
    sent_bytes: int = 0
    received_bytes: int = 0
    setup_bytes: int = 0

    def busy_workers(self, gigabits: float) -> float:
        """The driver's work and its link are the parts that all workers share."""
        link_seconds = 8 * max(self.sent_bytes, self.received_bytes) / (gigabits * 1e9)
        return self.worker_seconds / max(self.driver_seconds, link_seconds)


def workload(name: str, rows: int, width: int) -> tuple[nn.Module, Tensor, hemm.EncryptedModel]:
    if name == "product":
        net, x = nn.Linear(width, width), 2 * torch.rand(width, width) - 1
        return net, x, hemm.convert(net, x, algorithm="blas")
    digits, calibration = bundled_inputs(BUNDLED_DIGITS_TO_CLASSIFY)
    network, x = models.load(name), digits.images[torch.arange(rows) % len(digits)]
    return network, x, hemm.convert(network, x[:1], calibration=calibration, batch_sizes=min(rows, 4096))


@torch.no_grad()
def measure(name: str, options: Any) -> list[tuple[tuple[str, int], Result]]:
    net, x, model = workload(name, options.rows, options.width)
    client = hemm.Client(model.spec)
    request, expected = client.encrypt(x), net(x)

    def timed(serve: Callable[[Any], Any]) -> tuple[float, int]:
        times = []
        for _ in range(options.repeats):
            start = perf_counter()
            response = serve(request)
            times.append(perf_counter() - start)
        bits = precision_bits(client.decrypt(response), expected) or 0
        if bits < PROMISED_BITS:
            raise WorkFailedError(f"{name} matches PyTorch to only {precision(bits)}")
        return median(times), bits

    model(request)
    results = {0: Result(*timed(model))}
    for workers in options.workers:
        print(f"Measuring {name} on {workers} worker(s)", file=sys.stderr)
        with hemm.ray.local_cluster(workers):
            spread = hemm.ray.distribute(model)
            spread(request)
            setup_bytes, spread.traffic = spread.traffic.setup_bytes, hemm.ray.Traffic()
            timing, traffic = timed(spread), spread.traffic
        parts = (traffic.tasks, traffic.worker_seconds, traffic.driver_seconds)
        tasks, worker_seconds, driver_seconds = (part / options.repeats for part in parts)
        sent, received = traffic.sent_bytes // options.repeats, traffic.received_bytes // options.repeats
        results[workers] = Result(*timing, tasks, worker_seconds, driver_seconds, sent, received, setup_bytes)
    return [((name, workers), result) for workers, result in results.items()]


def cells(result: Result) -> dict[str, str]:
    own = {"Time": duration(result.seconds), "Precision": precision(result.precision_bits)}
    if not result.tasks:
        return own
    return own | {
        "Tasks": f"{result.tasks:g}",
        "In workers": duration(result.worker_seconds),
        "In the driver": duration(result.driver_seconds),
        "Sent": size(result.sent_bytes),
        "Received": size(result.received_bytes),
        "Sent once": size(result.setup_bytes),
        f"Busy workers at {', '.join(map(str, GIGABITS))} Gbit/s": ", ".join(
            f"{result.busy_workers(gigabits):.1f}" for gigabits in GIGABITS
        ),
    }


def main() -> None:
    parser = new_parser("ray_scaling", __doc__)
    add = parser.add_argument
    add("--work", nargs="+", choices=("cnn", "product"), default=["cnn", "product"], help="default: both")
    add("--workers", nargs="+", type=positive, default=[1, 2], metavar="N", help="cluster sizes (default: 1 2)")
    add("--rows", type=positive, default=16384, metavar="N", help="digits in the batch (default: 16384)")
    add("--width", type=positive, default=2048, metavar="N", help="of the product's square matrices (default: 2048)")
    add("--repeats", type=positive, default=3, metavar="N", help="calls after the warm-up (default: 3)")
    options = parser.parse_args()

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        results, failed = run_rows(options.work, lambda name: measure(name, options))
        print(markdown([{"Work": name, "Workers": str(count or "none"), **cells(x)} for (name, count), x in results]))
        runs = {f"{name}/{count}": asdict(result) for (name, count), result in results}
        record("ray_scaling", options.output, runs, {"rows": options.rows, "width": options.width})
    finally:
        torch.set_num_threads(threads)
    exit_if_any(failed)


if __name__ == "__main__":
    main()
