"""Reads the inputs of a call from files of any known format, and matches them to the model's arguments."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hemm_torch.core import HemmError, Interval
from hemm_torch.deploy.cli import images
from hemm_torch.deploy.cli.arrays import READERS, read_arrays, require_file, suffix_among
from hemm_torch.deploy.cli.spreadsheets import read_csv
from hemm_torch.model.signature import Key, as_tensor
from hemm_torch.model.spec import Spec
from hemm_torch.model.tables import Table

_TABLES = (".csv", ".tsv")
SUFFIXES = (*READERS, *_TABLES, *images.SUFFIXES)


class Expected(NamedTuple):
    """What is known of an input. Neither a table nor an image says which shape it has."""

    item: tuple[int, ...] | None = None
    """The shape without the batch, if that comes first."""
    allowed: Interval | None = None
    has_names: bool = False

    @staticmethod
    def by_spec(spec: Spec) -> dict[Key, "Expected"]:
        signature, preparation = spec.user_signature, spec.preparation
        expected = {key: Expected() for key in signature.keys if key not in signature.fixed}
        for key, wanted in ((key, x) for key, x in spec.inputs.items() if key in expected):
            shape, batched = wanted.arrangement.shape, wanted.arrangement.row_dims[:1] == (0,)
            item, allowed = shape[1:] if batched else None, wanted.allowed
            expected[key] = Expected(item, Interval(-math.inf, math.inf) if wanted.sizes else allowed)
        named = preparation.columns if preparation else ()
        return expected | {key: Expected(has_names=True) for key in named}

    @staticmethod
    def like(example: Any) -> "Expected":
        return Expected(has_names=True) if isinstance(example, Table) else Expected(tuple(example.shape[1:]) or None)


def read_inputs(paths: Sequence[Path], pixels: images.Pixels, expected: Mapping[Key, Expected]) -> dict[Key, Any]:
    """Reads the inputs of a call. A tensor that is alone in its file goes by position, unless its name is `expected`.

    Named inputs never go by position: a .safetensors file keeps no order, so neither does a model converted on one.
    """
    keys, suffixes = list(expected), [suffix_among(path, SUFFIXES) for path in paths]
    known, positions = {str(key): key for key in keys}, [key for key in keys if isinstance(key, int) or len(keys) == 1]
    if len(keys) == 1 and set(suffixes) <= set(images.SUFFIXES):
        batch = [
            _read(path, suffix, pixels, expected[keys[0]])[""] for path, suffix in zip(paths, suffixes, strict=True)
        ]
        if len({x.shape for x in batch}) == 1:
            return {keys[0]: torch.cat(batch)}
    inputs: dict[Key, Any] = {}
    for position, (path, suffix) in enumerate(zip(paths, suffixes, strict=True)):
        in_turn = positions[position] if position < len(positions) else str(path) if keys else position
        if not (arrays := _read(path, suffix, pixels, expected.get(in_turn, Expected(has_names=True)))):
            raise HemmError(f"{path} holds no tensor. Give a file with one or more.")
        for name, value in arrays.items():
            is_alone = len(arrays) == 1 and (name not in known or (name.isdecimal() and suffix != ".safetensors"))
            key = in_turn if is_alone else known.get(name, int(name) if name.isdecimal() else name)
            if key in inputs:
                raise HemmError(f"{path} gives input {key!r} a second time. Give each once.")
            inputs[key] = value
    if keys and set(inputs) != set(keys):
        remedy = "a file for each, in that order" if positions else "a .safetensors or .npz file with those names"
        raise HemmError(f"The model takes the inputs {keys}, but the files give {list(inputs)}. Give {remedy}.")
    return inputs


def _read(path: Path, suffix: str, pixels: images.Pixels, expected: Expected) -> dict[str, Any]:
    if suffix in READERS:
        return read_arrays(path)
    require_file(path)
    if suffix in images.SUFFIXES:
        return {"": images.read_image(path, pixels, expected.item, expected.allowed)}
    if isinstance(table := read_csv(path), Table) and expected.has_names:
        return {"": table}
    rows, item = as_tensor(table, str(path)), expected.item
    # A row may hold a whole item, such as the pixels of an image.
    return {"": rows.reshape(-1, *item) if item is not None and rows.shape[1] == math.prod(item) else rows}
