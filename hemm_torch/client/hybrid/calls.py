"""Handles the arguments of a call as one value, in the form of `convert`'s example: a tensor, a tuple or a dict."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hemm_torch.core import HemmError
from hemm_torch.model.signature import Plain, by_key, without_marks


def call_with(function: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return function(**inputs)
    return function(*inputs) if isinstance(inputs, tuple | list) else function(inputs)


def positional_names(layer: nn.Module) -> tuple[str, ...]:
    parameters = inspect.signature(layer.forward).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def as_inputs(names: tuple[str, ...], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Packs arguments into the one value that `call_with` takes. `names` are those of the positional parameters."""
    values = [*args, *kwargs.values()]
    if others := {type(x).__name__ for x in values if not isinstance(x, Tensor | bool | int | float | str | None)}:
        raise HemmError(
            f"It is called with a {' and a '.join(sorted(others))}, but only tensors and constants can go to a "
            "server. Name the layers inside it instead."
        )
    if not kwargs:
        return args[0] if len(args) == 1 else args
    if len(args) > len(names):
        raise HemmError("It takes *args and keywords at once. Name its parameters, or the layers inside it.")
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def fresh(inputs: Any) -> Any:
    """Returns a copy that a `forward` may change in place. It drops `plain` marks, as the client sees every input."""
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    return tree_map_only(Tensor, torch.clone, without_marks(inputs))


def record_calls(net: nn.Module, layers: Mapping[str, nn.Module], items: Iterable[Any]) -> dict[str, list[Any]]:
    """Runs `net` on each of `items`, and returns the inputs of every call of each layer, by the layer's name."""
    calls: dict[str, list[Any]] = {name: [] for name in layers}
    _watch(net, layers, items, lambda name, inputs: calls[name].append(fresh(inputs)))
    return calls


def first_readers(net: nn.Module, layers: Mapping[str, nn.Module], example: Any) -> dict[str, str]:
    """Returns for each layer the first one that gets the very same tensors in all its calls, which may be itself."""
    calls: dict[str, list[Any]] = {name: [] for name in layers}
    _watch(net, layers, [example], lambda name, inputs: calls[name].append(inputs))
    first: dict[tuple[int, ...], str] = {}
    return {name: first.setdefault(tuple(map(id, inputs)), name) for name, inputs in calls.items()}


def _watch(
    net: nn.Module, layers: Mapping[str, nn.Module], items: Iterable[Any], see: Callable[[str, Any], None]
) -> None:
    def hook(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            see(name, as_inputs(positional_names(layer), args, kwargs))
        except HemmError as error:
            raise HemmError(f"{name}: {error}") from None

    with ExitStack() as hooks:
        for name, layer in layers.items():
            # The layer's own hooks go with it to the server, so they must not have run yet.
            hooks.enter_context(layer.register_forward_pre_hook(partial(hook, name), prepend=True, with_kwargs=True))
        for item in items:
            try:
                call_with(net, fresh(item))
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                raise HemmError(
                    f"The model fails on the example or the calibration ({type(error).__name__}: {error}). Check "
                    "their shapes and types."
                ) from error


def calibration_items(calibration: Any, example: Any) -> Iterator[Any]:
    """Yields each batch of the calibration data in the structure of the example, without its labels."""
    example = fresh(example)
    if isinstance(calibration, str) or not (isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")):
        raise HemmError(f"calibration is a {type(calibration).__name__}. Give a batch, or an iterable of batches.")
    for item in [calibration] if _is_one_item(calibration, example) else calibration:
        yield _like(example, fresh(item))


def _is_one_item(calibration: Any, example: Any) -> bool:
    if isinstance(calibration, Tensor | Mapping):
        return True
    if not (isinstance(calibration, tuple | list) and calibration and isinstance(calibration[0], Tensor | Plain)):
        return False
    # For a model with one input, tensors are batches unless the later ones look like labels.
    kinds = {(x.ndim, x.dtype) if isinstance(x, Tensor) else None for x in calibration}
    return len(kinds) > 1 or sum(isinstance(x, Tensor) for x in by_key(example).values()) > 1


def _like(example: Any, item: Any) -> Any:
    values = by_key(example)
    given = item if isinstance(item, Mapping) else dict(zip(values, by_key(item).values(), strict=False))
    for key, value in values.items():
        if isinstance(value, Tensor):
            if not isinstance(given.get(key), Tensor):
                raise HemmError(f"A calibration item lacks the tensor {key!r}. Give items like the example.")
            # The items of a `Dataset` have no batch dimension.
            values[key] = given[key].unsqueeze(0) if given[key].ndim == value.ndim - 1 else given[key]
    return values if isinstance(example, Mapping) else tuple(values.values())
