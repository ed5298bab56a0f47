"""Constants that take their shape or their dtype from an encrypted tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hemm_torch.tensor.table import implements


def _created(function: Callable[..., torch.Tensor], input: Any, *args: Any, **kwargs: Any) -> Any:
    """The result stays in the clear, and costs nothing, until something encrypted is written into it."""
    values = function(torch.zeros(input.shape, dtype=input.dtype), *args, **kwargs)
    if not values.numel():
        return values
    result = input.deferred(values.shape, values.dtype)
    result.known = values
    return result


for _kind, _filled_as in {"zeros": "zeros", "ones": "ones", "full": "full", "empty": "zeros"}.items():
    implements(f"{_kind}_like")(partial(_created, getattr(torch, f"{_filled_as}_like")))
    implements(f"new_{_kind}")(partial(_created, getattr(torch.Tensor, f"new_{_filled_as}")))
implements("new_tensor")(partial(_created, torch.Tensor.new_tensor))
implements("zero", torch.ops.aten.zero)(lambda input: input * 0)
