"""Each trial gives its figures. Every answer is compared with PyTorch's."""

import hashlib
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from time import sleep
from typing import Any, TypeAlias

import httpx
from torch import Tensor

import hemm_torch as hemm
from experiments.harness.measurement import precision_bits
from experiments.harness.work import timed
from experiments.serving.process import ServerProcess
from hemm_torch.deploy.files import to_bytes
from hemm_torch.deploy.http import protocol

Figures: TypeAlias = dict[str, float]

_VALID_FOR_EACH_MALFORMED = 4


@dataclass(frozen=True)
class Work:
    net: Callable[[Tensor], Tensor]
    model: hemm.EncryptedModel
    images: Sequence[Tensor]
    tolerance: float
    """The error that the plan allows."""

    def is_right(self, logits: Tensor, image: Tensor) -> bool:
        return bool((logits - self.net(image)).abs().max() <= self.tolerance)


def latency(work: Work, server: ServerProcess) -> Figures:
    """Encrypt, compute and decrypt, in turns, so that a slow spell of the machine hits both ways."""
    remote = hemm.connect(server.url)
    client = remote.client
    ways = {"in_process": lambda x: client.decrypt(work.model(client.encrypt(x))), "http": remote}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    bits = []
    for image in work.images:
        for name, way in ways.items():
            logits, taken = timed(way, image)
            seconds[name].append(taken)
            bits.append(precision_bits(logits, work.net(image)) or 0)
    request = client.encrypt(work.images[0])
    return {f"{name}_seconds": median(times[1:]) for name, times in seconds.items()} | {
        "first_http_seconds": seconds["http"][0],
        "request_bytes": len(to_bytes(request)),
        "response_bytes": len(to_bytes(remote.run(request))),
        "key_bytes": len(to_bytes(client.public_keys)),
        "precision_bits": min(bits),
    }


def crowd(work: Work, server: ServerProcess, remotes: Sequence[hemm.RemoteModel]) -> Figures:
    """Each client sends every image, with malformed requests in between."""
    refused: list[bool] = []
    memory: list[int] = []

    def client(number: int) -> int:
        remote, generator, right = remotes[number], random.Random(number), 0
        keys = to_bytes(remote.client.public_keys)
        with httpx.Client(base_url=server.url, trust_env=False, timeout=None) as http:
            for position, image in enumerate(work.images):
                right += work.is_right(remote(image), image)
                if position % _VALID_FOR_EACH_MALFORMED == 0:
                    method, path, body = _malformed(keys, remote.client.encrypt(image), image, generator)
                    refused.append(http.request(method, path, content=body).is_client_error)
                    if number == 0:
                        memory.append(server.memory_bytes())
        return right

    with ThreadPoolExecutor(len(remotes)) as threads:
        right, seconds = timed(lambda: sum(threads.map(client, range(len(remotes)))))
    return {
        "requests": (requests := len(remotes) * len(work.images)),
        "right": right,
        "malformed": len(refused),
        "refused": sum(refused),
        "requests_per_second": requests / seconds,
        "memory_bytes_after_a_quarter": memory[len(memory) // 4],
        "memory_bytes_at_the_end": server.memory_bytes(),
    }


def restart(work: Work, server: ServerProcess, remotes: Sequence[hemm.RemoteModel]) -> Figures:
    """The clients call while the server is down."""
    before, image = server.stored_keys(), work.images[0]
    server.kill()
    with ThreadPoolExecutor(len(remotes)) as threads:
        calls = [threads.submit(remote, image) for remote in remotes]
        _, seconds = timed(server.start)
        right = sum(work.is_right(call.result(), image) for call in calls)
    uploads = len(server.stored_keys().items() - before.items())
    return {"clients": len(remotes), "right": right, "uploads": uploads, "start_seconds": seconds}


def health(server: ServerProcess, batch: Tensor) -> Figures:
    """The health route, polled throughout one long call."""
    remote = hemm.connect(server.url)
    waits: list[float] = []
    remote(batch[:1])
    request = remote.client.encrypt(batch)
    with ThreadPoolExecutor(1) as thread, httpx.Client(base_url=server.url, trust_env=False) as http:
        call = thread.submit(timed, remote.run, request)
        # Until the request has left, SEAL holds this process's own GIL.
        while not http.get(protocol.HEALTH).json()["queued"] and not call.done():
            sleep(0.001)
        while not waits or not call.done():
            waits.append(timed(lambda: http.get(protocol.HEALTH).raise_for_status())[1])
            sleep(0.02)
    return {"call_seconds": call.result()[1], "median_seconds": median(waits), "longest_seconds": max(waits)}


def _malformed(keys: bytes, encrypted: Any, image: Tensor, generator: random.Random) -> tuple[str, str, bytes]:
    def path(route: str, data: bytes) -> str:
        return route.format(digest=hashlib.sha256(data).hexdigest())

    good, run = to_bytes(encrypted), path(protocol.RUN, keys)
    cut = generator.randrange(len(good))
    return generator.choice(
        [
            ("POST", run, good[:cut]),
            ("POST", run, good[:cut] + bytes([good[cut] ^ 1]) + good[cut + 1 :]),
            ("POST", run, generator.randbytes(cut)),
            ("POST", run, to_bytes(image)),
            ("POST", run, to_bytes(encrypted[:, :, :14])),
            ("POST", path(protocol.RUN, good), good),
            ("PUT", path(protocol.KEYS, keys[:cut]), keys[:cut]),
            ("PUT", path(protocol.KEYS, keys), good),
        ]
    )
