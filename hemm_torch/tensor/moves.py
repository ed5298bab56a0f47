"""Functions that copy elements of several tensors into one, or fill in zeros. PyTorch applies them to the positions."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from hemm_torch.core import UnsupportedError
from hemm_torch.tensor.arithmetic import add, constant
from hemm_torch.tensor.operand import Operand
from hemm_torch.tensor.store import Variable
from hemm_torch.tensor.table import implements, name_of


def _moved(function: Callable[..., Any], data: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    """Runs `function`, whose arguments at the positions `data` hold the elements that it copies."""
    others = [x for position, x in enumerate(args) if position not in data]
    if any(isinstance(leaf, Operand | Variable) for leaf in tree_leaves((others, kwargs))):
        raise UnsupportedError(f"{name_of(function)} is supported only with constant positions: use torch.where")
    if max(data) >= len(args) or kwargs.get("reduce") or kwargs.get("accumulate"):
        raise UnsupportedError(f"{name_of(function)} takes its tensors by position here, and only copies them")
    sources = [args[position] if isinstance(args[position], Operand) else constant(args[position]) for position in data]
    starts, numbered = [1], list(args)
    for position, x in zip(data, sources, strict=True):
        numbers = torch.arange(x.numel(), dtype=torch.float64).reshape(x.shape) + starts[-1]
        numbered[position] = numbers if isinstance(args[position], Operand | torch.Tensor) else float(numbers)
        starts.append(starts[-1] + x.numel())
    numbers = function(*numbered, **kwargs).long()
    terms = [_term(x, numbers - start) for x, start in zip(sources, starts, strict=False) if x.numel()]
    terms.sort(key=lambda term: not isinstance(term, Operand))
    return reduce(add, terms).relabelled(sources[0].dtype)


def _term(x: Any, positions: torch.Tensor) -> Any:
    """Returns the elements of `x` at these flat positions, and zeros where a position lies outside it."""
    inside = (positions >= 0) & (positions < x.numel())
    picked = x.flatten()[positions.clamp(0, x.numel() - 1)]
    if not isinstance(x, Operand) or inside.all():
        return picked if isinstance(x, Operand) else torch.where(inside, picked, 0)
    # Each zero is some element times 0, which has to be from the right row of the batch.
    index, features = picked.contents.index, x.contents.store.features
    filling = x.contents.index if x.shape == index.shape else _rows(index // features, inside) * features
    return x.aliased(torch.where(inside, index, filling)) * inside


def _rows(rows: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """Spreads the known rows along every dimension in which they do not change."""
    rows = rows.masked_fill(~known, -1)
    for dim in range(rows.ndim):
        common = rows.amax(dim, keepdim=True)
        rows = common if ((rows == common) | (rows < 0)).all() else rows
    return rows.clamp(min=0)


def _assigned(x: torch.Tensor, key: Any, value: Any) -> torch.Tensor:
    x[key] = value
    return x


def _put(x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False) -> torch.Tensor:
    if accumulate:
        raise UnsupportedError("index_put on an encrypted tensor does not accumulate")
    result: torch.Tensor = torch.ops.aten.index_put(x, indices, values)
    return result


implements(torch.Tensor.__setitem__)(partial(_moved, _assigned, (0, 2)))
implements("index_put")(partial(_moved, _put, (0, 2)))
implements(torch.ops.aten.copy)(lambda input, src, non_blocking=False: _moved(_assigned, (0, 2), input, ..., src))
implements(F.unfold)(partial(_moved, F.unfold, (0,)))
implements(torch.ops.aten.im2col)(partial(_moved, torch.ops.aten.im2col, (0,)))
for _name, _data in {
    **dict.fromkeys(("tril", "triu", "diag_embed"), (0,)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
}.items():
    implements(_name)(partial(_moved, getattr(torch, _name), _data))
