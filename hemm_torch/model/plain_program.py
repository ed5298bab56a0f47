"""What a model computes from some of its inputs alone, recorded so that each call can replay it in the clear.

The server has one such program for the plain inputs, and the client one for token ids and masks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.core import Floats
from hemm_torch.model.arrangement import Arrangement, resized
from hemm_torch.model.signature import Key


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
