"""Plain tensors in the files of NumPy, PyTorch and safetensors. None is read in a way that can run code."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from hemm_torch.core import HemmError
from hemm_torch.deploy.cli.spreadsheets import csv_bytes
from hemm_torch.formats.disk import created
from hemm_torch.model.signature import by_key

WRITTEN = (".npy", ".safetensors", ".csv")


def _read_npy(path: Path) -> Any:
    # Mapping it refuses pickled objects, and a shape that is larger than the file.
    return np.lib.format.open_memmap(path, mode="r")


def _read_npz(path: Path) -> Any:
    with np.load(path, allow_pickle=False) as archive:
        return {name.removeprefix("arr_"): array for name, array in archive.items()}


def _read_torch(path: Path) -> Any:
    if torch.__version__ < "2.6":
        raise HemmError(f"{path} may run code under a PyTorch before 2.6. Upgrade it, or give a .safetensors file.")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise HemmError(f"{path} holds more than tensors, and may run code. Save a tensor or a state_dict.") from None


READERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".safetensors": safetensors.torch.load_file,
    ".pt": _read_torch,
    ".pth": _read_torch,
}


def suffix_among(path: Path, suffixes: Sequence[str]) -> str:
    if (suffix := path.suffix.lower()) not in suffixes:
        raise HemmError(f"{path} has no known format. End its name with {', '.join(suffixes[:-1])} or {suffixes[-1]}.")
    return suffix


def require_file(path: Path) -> None:
    if not path.is_file():
        raise HemmError(f"{path} is not a file. Check the path.")


def read_arrays(path: Path) -> dict[str, torch.Tensor]:
    """Returns the tensors of a file by name, or else by position."""
    suffix = suffix_among(path, list(READERS))
    require_file(path)
    try:
        return {str(name): _tensor(value) for name, value in by_key(READERS[suffix](path)).items()}
    except HemmError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise HemmError(f"{path} cannot be read as numbers ({error}). Save it again as {suffix}.") from error


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"it holds a {type(value).__name__} in place of a tensor")
    return value.detach()


def named_tensors(structure: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors of a nested structure, each named by its path in it, such as "logits" or "1.0"."""
    leaves = list(_leaves(structure, ()))
    if len(named := dict(leaves)) < len(leaves):
        raise HemmError("Two results would have the same name. Decrypt them with hemm.Client.decrypt in Python.")
    return named


def write_arrays(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    suffix, (first, *others) = suffix_among(path, WRITTEN), tensors.values()
    if suffix == ".npy" and (others or first.dtype == torch.bfloat16):
        held = f"the tensors {list(tensors)}" if others else "bfloat16"
        raise HemmError(f"{path} cannot hold {held}. Write to a .safetensors file.")
    with created(path) as stream:
        if suffix == ".npy":
            np.save(stream, first.numpy(), allow_pickle=False)
        elif suffix == ".csv":
            stream.write(csv_bytes(tensors, path))
        else:
            stream.write(safetensors.torch.save({name: x.contiguous().clone() for name, x in tensors.items()}))


def printed(tensors: Mapping[str, torch.Tensor]) -> str:
    """Returns every value as text, where PyTorch would leave out those of a large tensor."""
    torch.set_printoptions(profile="full")
    try:
        return "\n".join(f"{name}: {tensor}" for name, tensor in tensors.items())
    finally:
        torch.set_printoptions(profile="default")


def _leaves(value: Any, place: tuple[object, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(map(str, place)) or "output", value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*place, key))
