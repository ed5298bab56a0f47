"""How the tensors of a call become rows for a program, and its results become tensors again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.core import Floats, Indices
from hemm_torch.model.arrangement import Arrangement, common_batch, float_rows, resized
from hemm_torch.model.plain_program import PlainProgram
from hemm_torch.model.signature import Key, Signature


@dataclass(eq=False)
class Output:
    arrangement: Arrangement
    columns: Indices
    """Which features of its node the output shows."""
    dtype: torch.dtype
    single_shape: tuple[int, ...] | None = None
    """The shape for a batch of one, which a `squeeze()` changes."""

    def shaped(self, rows: torch.Tensor, batch: int) -> torch.Tensor:
        """Returns the output for this batch size, given the `(rows, features)` of its node."""
        tensor = self.arrangement.from_rows(rows if self._shows_all(rows.shape[1]) else rows[:, self.columns])
        return tensor.reshape(self.single_shape) if batch == 1 and self.single_shape is not None else tensor

    def _shows_all(self, features: int) -> bool:
        return len(self.columns) == features and bool((self.columns[:-1] < self.columns[1:]).all())


@dataclass(frozen=True, eq=False)
class Interface:
    """The inputs and the outputs of a model, as its `forward` takes and gives them."""

    signature: Signature
    encrypted: dict[Key, Arrangement]
    plain_program: PlainProgram
    structure: Any
    """What the model returns, with an `Output` for each tensor."""

    @property
    def outputs(self) -> list[Output]:
        return [leaf for leaf in tree_leaves(self.structure) if isinstance(leaf, Output)]

    @property
    def arrangements(self) -> dict[Key, Arrangement]:
        return self.encrypted | self.plain_program.inputs

    @property
    def lead(self) -> Arrangement:
        """The arrangement of any encrypted input, since all have the same rows."""
        return next(iter(self.encrypted.values()))

    def rows(self, tensors: Mapping[Key, torch.Tensor]) -> list[Floats]:
        """Returns the graph's inputs for a call in the clear, each as `(rows, features)`."""
        batch = common_batch(self.arrangements, tensors)
        return [
            float_rows(arrangement, tensors[key]) for key, arrangement in self.encrypted.items()
        ] + self.plain_program.replay(tensors, batch)

    def assemble(self, results: list[Any]) -> Any:
        by_output = dict(zip(self.outputs, results, strict=True))
        return tree_map_only(Output, by_output.__getitem__, self.structure)


def with_batch(
    arrangements: Mapping[Key, Arrangement], tensors: Mapping[Key, torch.Tensor], batch: int
) -> dict[Key, torch.Tensor]:
    """Returns copies of the tensors, with their items cut or repeated to this batch size."""
    return {
        key: resized(tensors[key], a.row_dims[0], batch) if a.row_dims else tensors[key].clone()
        for key, a in arrangements.items()
    }
