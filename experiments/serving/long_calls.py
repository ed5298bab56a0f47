"""Trials with a model that bootstraps: a call of minutes through a proxy, and calls that are given up."""

import _thread
import math
import signal
import threading
import time
from collections.abc import Iterator
from time import perf_counter

import httpx
import torch
from torch import Tensor, nn

import hemm_torch as hemm
from experiments.harness.units import duration
from experiments.harness.verdicts import Verdict
from experiments.serving.process import server_process
from experiments.serving.proxy import proxied

CALL_SECONDS, IDLE_SECONDS = 180, 20
ROWS, WIDTH, LAYERS = 512, 64, 12
_INTERRUPTS = (0.7, 1.5, 2.3, 3.1, 3.9, 4.7)


def long_calls() -> dict[str, float]:
    layers = (module for _ in range(LAYERS) for module in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    net, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(ROWS, WIDTH)
    model = hemm.convert(net, x, bootstrap=True)
    client = hemm.Client(model.spec)
    figures = {"interrupt_seconds": max(_interrupted(model, client.encrypt(x.repeat(2, 1)), t) for t in _INTERRUPTS)}
    with server_process(model) as server, proxied(server.url, idle_seconds=IDLE_SECONDS) as link:
        remote = hemm.connect(link.url, client=client)
        remote(x)
        start = perf_counter()
        remote(x)
        many = x.repeat(math.ceil(1.1 * CALL_SECONDS / (perf_counter() - start)), 1)
        calls, start = _metric(server.url, "hemm_call_seconds_count"), perf_counter()
        error = float((remote(many) - net(many)).abs().max() / net(many).abs().max())
        figures |= {"call_seconds": perf_counter() - start, "error": error}
        figures["times_computed"] = _metric(server.url, "hemm_call_seconds_count") - calls
        for way in ("cancelled", "vanished"):
            figures[f"{way}_seconds"] = _wait_behind(server.url, remote, many, x, vanishes=way == "vanished")
    return figures


def judged(run: dict[str, float]) -> Iterator[Verdict]:
    work = f"A call of {duration(run['call_seconds'])} through a proxy that cuts at {IDLE_SECONDS} s"
    found, met = f"error {run['error']:.2%}", run["error"] < 0.02 and run["times_computed"] == 1
    yield Verdict(work, found, f"computed {run['times_computed']:.0f} time(s)", None, "right, once", met)
    for way in ("cancelled", "vanished"):
        wait = run[f"{way}_seconds"]
        yield Verdict(f"The wait behind a client that has {way}", duration(wait), "", None, "under 10 s", wait < 10)
    wait = run["interrupt_seconds"]
    yield Verdict("The slowest Ctrl-C in a local call", duration(wait), "", None, "under 1 s", wait < 1)


def _interrupted(model: hemm.EncryptedModel, request: hemm.EncryptedTensor, after: float) -> float:
    # A process in the background starts with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start = perf_counter()
    threading.Timer(after, _thread.interrupt_main).start()
    try:
        model(request)
    except KeyboardInterrupt:
        return perf_counter() - start - after
    raise RuntimeError("The call ended before its interruption.")


def _wait_behind(url: str, remote: hemm.RemoteModel, many: Tensor, few: Tensor, *, vanishes: bool) -> float:
    """Returns how long a call waits for the worker, if it comes just as another client gives its own up."""
    other = hemm.connect(url, client=remote.client)
    future = other.submit(many)
    while not (future.progress or future.done()):
        time.sleep(0.1)
    time.sleep(3)
    waited = _metric(url, "hemm_wait_seconds_sum")
    if vanishes:
        other.close()
    else:
        future.cancel()
    remote(few)
    return _metric(url, "hemm_wait_seconds_sum") - waited


def _metric(url: str, name: str) -> float:
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))
