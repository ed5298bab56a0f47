"""Plain tensors in .npy and .safetensors files. Neither format runs code."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError

from hemm_torch.core import HemmError
from hemm_torch.formats.disk import created
from hemm_torch.model.signature import Key

SUFFIXES = (".npy", ".safetensors")


def require_suffix(path: Path, suffixes: Sequence[str] = SUFFIXES) -> None:
    if path.suffix not in suffixes:
        raise HemmError(
            f"{path} is not a {' or '.join(suffixes)} file. Give one: other formats, such as PyTorch's, may run code."
        )


def read_arrays(path: Path) -> dict[str, torch.Tensor]:
    """Returns the tensors of a file by name. The one tensor of a .npy file has the empty name."""
    require_suffix(path)
    if not path.is_file():
        raise HemmError(f"{path} is not a file. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        # Mapping it refuses pickled objects, and a shape that is larger than the file.
        array = np.lib.format.open_memmap(path, mode="r")
        return {"": torch.from_numpy(np.array(array, array.dtype.newbyteorder("=")))}
    except (OSError, OverflowError, SafetensorError, SyntaxError, TokenError, TypeError, ValueError) as error:
        raise HemmError(f"{path} cannot be read as numbers ({error}). Save it again as {path.suffix}.") from error


def read_inputs(paths: Sequence[Path], keys: Sequence[Key] = ()) -> dict[Key, torch.Tensor]:
    """Reads the inputs of a call. A tensor that is alone in its file goes by position, unless `keys` has its name.

    Named inputs never go by position: a .safetensors file keeps no order, so neither does a model converted on one.
    """
    known, positions = {str(key): key for key in keys}, [key for key in keys if isinstance(key, int) or len(keys) == 1]
    inputs: dict[Key, torch.Tensor] = {}
    for position, path in enumerate(paths):
        if not (arrays := read_arrays(path)):
            raise HemmError(f"{path} holds no tensor. Give a file with one or more.")
        for name, tensor in arrays.items():
            if len(arrays) == 1 and name not in known:
                key = positions[position] if position < len(positions) else str(path) if keys else position
            else:
                key = known.get(name, int(name) if name.isdecimal() else name)
            if key in inputs:
                raise HemmError(f"{path} gives input {key!r} a second time. Give each once.")
            inputs[key] = tensor
    if keys and set(inputs) != set(keys):
        remedy = "a file for each, in that order" if positions else "a .safetensors file with those names"
        raise HemmError(f"The model takes the inputs {list(keys)}, but the files give {list(inputs)}. Give {remedy}.")
    return inputs


def named_tensors(structure: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors of a nested structure, each named by its path in it, such as "logits" or "1.0"."""
    leaves = list(_leaves(structure, ()))
    if len(named := dict(leaves)) < len(leaves):
        raise HemmError("Two results would have the same name. Decrypt them with hemm.Client.decrypt in Python.")
    return named


def write_arrays(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    first, *others = tensors.values()
    if path.suffix == ".npy" and (others or first.dtype == torch.bfloat16):
        held = f"the tensors {list(tensors)}" if others else "bfloat16"
        raise HemmError(f"{path} cannot hold {held}. Write to a .safetensors file.")
    with created(path) as stream:
        if path.suffix == ".npy":
            np.save(stream, first.numpy(), allow_pickle=False)
        else:
            stream.write(safetensors.torch.save({name: x.contiguous().clone() for name, x in tensors.items()}))


def _leaves(value: Any, place: tuple[object, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(map(str, place)) or "output", value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*place, key))
