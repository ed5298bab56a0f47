"""Functions that only move, copy or describe elements. PyTorch itself applies them, to the index."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.core import Matrix, UnsupportedError
from hemm_torch.ir.weights import Sparse
from hemm_torch.tensor.arithmetic import add
from hemm_torch.tensor.operand import Operand
from hemm_torch.tensor.store import Variable
from hemm_torch.tensor.table import implements, name_of

_REARRANGING = """
    __getitem__ broadcast_to chunk contiguous detach diagonal expand flatten flip index_select moveaxis movedim narrow
    permute positive ravel repeat repeat_interleave reshape roll select split squeeze swapaxes t tile transpose unbind
    unflatten unfold unsqueeze pixel_shuffle pixel_unshuffle channel_shuffle dim numel size
""".split()  # noqa: SIM905


def _rearrange(function: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(leaf, Operand | Variable) for leaf in tree_leaves((args, kwargs))):
        raise UnsupportedError(f"{name_of(function)} is supported only with constant positions")
    return tree_map_only(torch.Tensor, input.aliased, function(input.contents.index, *args, **kwargs))


for _name in _REARRANGING:
    for _function in filter(callable, (getattr(owner, _name, None) for owner in (torch, torch.Tensor))):
        implements(_function)(partial(_rearrange, _function))

# An index has strides of its own, so a view that PyTorch allows may need a copy of the index.
implements(torch.Tensor.view)(partial(_rearrange, torch.Tensor.reshape))
implements("view_as", "reshape_as")(lambda input, other: input.reshape(other.shape))
implements("expand_as")(lambda input, other: input.expand(other.shape))
implements("is_floating_point")(lambda input: input.dtype.is_floating_point)


@implements("clone")
def clone(input: Operand, *, memory_format: Any = None) -> Any:
    return input.derived(input.contents.rearranged(torch.clone))


def _cast(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Sets the dtype that decryption gives. Ciphertexts stay on the CPU."""
    stand_ins = tree_map_only(Operand, lambda x: torch.empty(0, dtype=x.dtype), args)
    result = function(*stand_ins, **kwargs)
    input = args[0]
    if not isinstance(input, Operand):
        return result
    if result.dtype == input.dtype:
        return input
    if not result.dtype.is_floating_point:
        raise UnsupportedError(f"a cast to {result.dtype} is not supported on encrypted tensors")
    return type(input)(input.contents, result.dtype)


for _name in ("to", "type", "type_as", "float", "double", "cpu"):
    implements(getattr(torch.Tensor, _name))(partial(_cast, getattr(torch.Tensor, _name)))


@implements(F.pad)
def pad(input: Operand, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode != "constant":
        return input.aliased(F.pad(input.contents.index.double(), pad, mode).long())
    dims = len(pad) // 2
    inner = input.shape[input.ndim - dims :]
    sources = F.pad(torch.arange(inner.numel()).reshape(inner), pad, value=-1)
    flat = sources.flatten().numpy()
    rows = np.flatnonzero(flat >= 0)
    embedding = Matrix((len(flat), inner.numel()), rows, flat[rows], np.ones(len(rows)))
    padded = input.derived(input.contents.transform(Sparse(embedding), dims, sources.shape))
    return add(padded, (sources < 0).to(input.dtype) * value) if value else padded


@implements("cat", "concat", "concatenate")
def cat(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Any:
    dim = dim if axis is None else axis
    # PyTorch skips a tensor of shape (0,), and caches start from one.
    tensors = [x for x in tensors if x.shape != (0,)]
    if len(tensors) == 1:
        return tensors[0].clone()
    length = torch.cat([torch.empty(x.shape, dtype=torch.bool) for x in tensors], dim).shape[dim]
    pieces, start = [], 0
    for x in tensors:
        pieces.append(F.pad(x.movedim(dim, -1), (start, length - start - x.shape[dim])))
        start += x.shape[dim]
    pieces.sort(key=lambda piece: not isinstance(piece, Operand))
    return reduce(add, pieces).movedim(-1, dim)


@implements("stack")
def stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    return cat([x.unsqueeze(dim) for x in tensors], dim)
