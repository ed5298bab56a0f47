"""What a model computes from its plain inputs alone, recorded so that each call can replay it in the clear."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from hemm_torch.core import Floats, HemmError
from hemm_torch.model.arrangement import Arrangement, resized
from hemm_torch.model.signature import Key
from hemm_torch.tensor import Variable


@dataclass(frozen=True)
class Register:
    number: int


@dataclass
class PlainProgram:
    inputs: dict[Key, Arrangement]
    batch: int
    """The batch size that it was recorded at, and is replayed at."""
    calls: list[tuple[str, Any]] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    registers: int = 0

    def track(self, value: torch.Tensor) -> Recorded:
        self.registers += 1
        return Recorded(value, self, self.registers - 1)

    def replay(self, tensors: Mapping[Key, torch.Tensor], batch: int) -> list[Floats]:
        """Returns each result for these plain inputs, as `(rows, features)`."""
        if not self.results:
            return []
        runs = [self._run(tensors, start) for start in range(0, batch, self.batch)]
        return [np.concatenate(parts)[: len(parts[0]) // self.batch * batch] for parts in zip(*runs, strict=True)]

    def _run(self, tensors: Mapping[Key, torch.Tensor], start: int) -> list[Floats]:
        given = ((tensors[key], arrangement.row_dims) for key, arrangement in self.inputs.items())
        registers = [resized(x, dims[0], self.batch, start) if dims else x.clone() for x, dims in given]

        def load(register: Register) -> torch.Tensor:
            return registers[register.number]

        for name, arguments in self.calls:
            args, kwargs = tree_map_only(Register, load, arguments)
            operator: Any = reduce(getattr, name.split("."), torch.ops)
            registers.extend(tree_leaves(operator(*args, **kwargs)))
        return [registers[number].double().numpy() for number in self.results]


class Recorded(Variable):
    """While tracing, a plain tensor that adds every operator which is applied to it to the program."""

    value: torch.Tensor
    plain_program: PlainProgram
    register: int

    def __new__(cls, value: torch.Tensor, plain_program: PlainProgram, register: int) -> Recorded:
        self = torch.Tensor._make_wrapper_subclass(cls, value.shape, value.stride(), dtype=value.dtype)
        self.value, self.plain_program, self.register = value, plain_program, register
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        arguments = (args, kwargs or {})
        plain_program = next(leaf.plain_program for leaf in tree_leaves(arguments) if isinstance(leaf, Recorded))
        if operator._schema.is_mutable and not isinstance(args[0], Recorded):
            raise HemmError(f"{operator} writes a plain input into a constant. Use the form that is not in place.")
        real_args, real_kwargs = tree_map_only(Recorded, lambda x: x.value, arguments)
        result = operator(*real_args, **real_kwargs)
        if not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            raise HemmError("The model reads a number from a plain input, which varies. Use tensor operations.")
        plain_program.calls.append((str(operator), tree_map(_stored, arguments)))
        return tree_map(plain_program.track, result)


def _stored(argument: Any) -> Any:
    if isinstance(argument, Recorded):
        return Register(argument.register)
    return argument.detach().clone() if isinstance(argument, torch.Tensor) else argument
