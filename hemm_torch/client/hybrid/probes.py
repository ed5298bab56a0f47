"""Finds out whether a layer is affine or works token by token, by running it on plain data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from hemm_torch.client.hybrid.calls import call_with, fresh

_SEQUENCES, _TOKENS = 2, 3


def tensors_in(structure: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, Tensor)]


def as_tokens(structure: Any) -> Any:
    """Reshapes each tensor in the structure from `(..., features)` to `(tokens, features)`."""
    return tree_map_only(Tensor, lambda x: x.reshape(-1, *x.shape[-1:]), structure)


def treats_tokens_alike(layer: nn.Module, calls: Sequence[Any]) -> bool:
    """Tells whether the layer maps each vector of the last dimension on its own, so that any length will do."""
    if not all(len({x.shape[:-1] for x in tensors_in(call)}) == 1 and tensors_in(call)[0].ndim > 1 for call in calls):
        return False
    probe = _random_like(calls[0], 0, (_SEQUENCES, _TOKENS))
    try:
        together = tensors_in(as_tokens(_run(layer, probe)))
        alone = [tensors_in(_run(layer, _token(probe, position))) for position in range(_SEQUENCES * _TOKENS)]
        return agree([torch.cat(parts) for parts in zip(*alone, strict=True)], together) and all(
            _survives_flattening(layer, call) for call in (probe, *calls)
        )
    except Exception:  # The user's `forward` may fail in any way on a shape that it never meant to take.
        return False


def is_affine(layer: nn.Module, call: Any) -> bool:
    a, b = _random_like(call, 1), _random_like(call, 2)
    others = iter(tensors_in(b))
    middle = tree_map_only(Tensor, lambda x: ((x + next(others)) / 2).to(x.dtype), a)
    ends = zip(tensors_in(_run(layer, a)), tensors_in(_run(layer, b)), strict=True)
    return agree(tensors_in(_run(layer, middle)), [(x + y) / 2 for x, y in ends])


def agree(actual: Any, expected: Any) -> bool:
    """Tells whether two structures hold the same tensors, up to rounding errors."""
    return tree_flatten(actual)[1] == tree_flatten(expected)[1] and all(
        x.shape == y.shape and _close(x, y) for x, y in zip(tensors_in(actual), tensors_in(expected), strict=True)
    )


def _close(x: Tensor, y: Tensor) -> bool:
    if not y.is_floating_point() or not y.numel():
        return x.equal(y)
    largest = float(y.nan_to_num(0, 0, 0).abs().max())
    return x.allclose(y, rtol=0, atol=max(1e-4, 4 * torch.finfo(y.dtype).eps) * largest, equal_nan=True)


def _survives_flattening(layer: nn.Module, call: Any) -> bool:
    leading = tensors_in(call)[0].shape[:-1]
    restored = tree_map_only(Tensor, lambda y: y.unflatten(0, leading), _run(layer, as_tokens(call)))
    return agree(restored, _run(layer, call))


def _run(layer: nn.Module, inputs: Any) -> Any:
    return call_with(layer, fresh(inputs))


def _token(inputs: Any, position: int) -> Any:
    return tree_map_only(Tensor, lambda x: x[position : position + 1], as_tokens(inputs))


def _random_like(inputs: Any, seed: int, leading: tuple[int, ...] | None = None) -> Any:
    """Draws random inputs of a similar magnitude. An example may be too regular to show how a layer mixes values."""
    generator = torch.Generator().manual_seed(seed)

    def draw(x: Tensor) -> Tensor:
        shape = x.shape if leading is None else (*leading, x.shape[-1])
        if not x.is_floating_point():
            return x.flatten()[torch.randint(x.numel(), shape, generator=generator)]
        return torch.randn(shape, generator=generator).to(x) * max(1.0, float(x.nan_to_num(0, 0, 0).abs().mean()))

    return tree_map_only(Tensor, draw, inputs)
