"""The round trip: the client encrypts, the server computes, the client decrypts."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

import torch
from torch import Tensor
from tqdm import tqdm

import hemm_torch as hemm

LARGEST_CHUNK = 8192  # more digits at once would take more memory and save no time


@dataclass
class Costs:
    seconds: dict[str, float] = field(default_factory=dict)
    nbytes: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + perf_counter() - start

    def as_metrics(self, prefix: str) -> dict[str, float]:
        times = {f"{prefix}/{stage}_seconds": seconds for stage, seconds in self.seconds.items()}
        return times | {f"{prefix}/{name}_bytes": size for name, size in self.nbytes.items()}

    def __str__(self) -> str:
        times = ", ".join(f"{stage} {seconds * 1e3:,.1f} ms" for stage, seconds in self.seconds.items())
        sizes = ", ".join(f"{name} {size / 1e6:,.2f} MB" for name, size in self.nbytes.items())
        return f"{times}; {sizes}"


def encrypted_model_bytes(model: hemm.EncryptedModel, keys: hemm.PublicKeys) -> int:
    """The size of a model with encrypted weights, without the keys that it refers to."""
    return len(pickle.dumps(model)) - len(pickle.dumps(keys))


@contextmanager
def progress_bar(steps: int) -> Iterator[Callable[[hemm.Step], None]]:
    """Gives what a model takes as `progress`."""
    with tqdm(total=steps, desc="starting", unit="step", leave=False) as bar:

        def advance(step: hemm.Step) -> None:
            bar.set_description(step.name, refresh=False)
            bar.update()

        yield advance


def classify(
    model: hemm.EncryptedModel, client: hemm.Client, images: Tensor, chunk_size: int = 1
) -> tuple[Tensor, Costs]:
    """The decrypted logits of `images`, and what they cost."""
    chunks = images.split(chunk_size)
    costs = Costs()
    logits = []
    with progress_bar(len(chunks) * len(model.plan.steps)) as advance:
        for chunk in chunks:
            with costs.timing("encrypt"):
                request = client.encrypt(chunk)
            with costs.timing("server"):
                response = model(request, progress=advance)
            with costs.timing("decrypt"):
                logits.append(client.decrypt(response))
            costs.nbytes.update(request=request.nbytes, response=response.nbytes)
            del request, response  # or two chunks' ciphertexts would be in memory at once
    return torch.cat(logits), costs
