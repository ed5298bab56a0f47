"""One long encrypted call, with its progress and its costs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils._pytree import tree_leaves
from tqdm import tqdm

import hemm_torch as hemm
from examples.mnist.inference import Costs


def round_trip(model: hemm.EncryptedModel, client: hemm.Client, inputs: Any, costs: Costs) -> Any:
    """Takes inputs in the structure of the model's example, and returns the decrypted result."""
    with costs.timing("encrypt"):
        request = client.encrypt(inputs)
    with costs.timing("server"), _time_remaining(model.plan.steps) as advance:
        response = model(request, progress=advance)
    with costs.timing("decrypt"):
        result = client.decrypt(response)
    costs.nbytes.update(request=_nbytes(request), response=_nbytes(response))
    return result


def _nbytes(structure: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(structure) if isinstance(x, hemm.EncryptedTensor))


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
