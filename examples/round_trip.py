"""One long encrypted call, with its progress and its costs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor
from tqdm import tqdm

import hemm_torch as hemm
from examples.mnist.inference import Costs


def round_trip(model: hemm.EncryptedModel, client: hemm.Client, inputs: Sequence[Tensor], costs: Costs) -> Tensor:
    with costs.timing("encrypt"):
        encrypted = client.encrypt(*inputs)
    request = encrypted if isinstance(encrypted, tuple) else (encrypted,)
    with costs.timing("server"), _time_remaining(model.plan.steps) as advance:
        response = model(*request, progress=advance)
    with costs.timing("decrypt"):
        result: Tensor = client.decrypt(response)
    costs.nbytes.update(request=sum(x.nbytes for x in request), response=response.nbytes)
    return result


@contextmanager
def _time_remaining(steps: Sequence[hemm.Step]) -> Iterator[Callable[[hemm.Step], None]]:
    """A bootstrap takes a thousand times as long as a sum, so each step counts by its predicted time."""
    layout = "{percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left, {desc}"
    with tqdm(total=sum(map(_weight, steps)), desc="starting", bar_format=layout, smoothing=0, leave=False) as bar:

        def advance(step: hemm.Step) -> None:
            bar.set_description_str(step.name, refresh=False)
            bar.update(_weight(step))

        yield advance


def _weight(step: hemm.Step) -> int:
    return 1 + round(step.seconds * 1e6)
