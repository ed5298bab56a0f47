"""Runs a model's own `forward` on symbolic tensors, to get its graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.compiler.arrangement import Arrangement, common_batch, float_rows, resized
from hemm_torch.compiler.graph import Graph, Node
from hemm_torch.compiler.recorder import NodeStore, Recorder, RowsMix
from hemm_torch.compiler.signature import Key, Signature
from hemm_torch.compiler.tape import Recorded, Tape
from hemm_torch.core.errors import HemmError, UnsupportedError
from hemm_torch.core.sparse import Floats, Indices
from hemm_torch.tensor.operand import Operand
from hemm_torch.tensor.store import Rows
from hemm_torch.tensor.view import View


@dataclass(eq=False)
class Output:
    arrangement: Arrangement
    columns: Indices
    """Which features of its node the output shows."""
    dtype: torch.dtype
    single_shape: tuple[int, ...] | None = None
    """The shape for a batch of one, which a `squeeze()` changes."""

    def shaped(self, rows: torch.Tensor, batch: int) -> torch.Tensor:
        """From all features of its node."""
        tensor = self.arrangement.from_rows(rows if self._shows_all(rows.shape[1]) else rows[:, self.columns])
        return tensor.reshape(self.single_shape) if batch == 1 and self.single_shape is not None else tensor

    def _shows_all(self, features: int) -> bool:
        return len(self.columns) == features and bool((self.columns[:-1] < self.columns[1:]).all())


@dataclass(frozen=True, eq=False)
class Interface:
    """How the tensors of a call become rows for the graph, and its results become tensors again."""

    signature: Signature
    encrypted: dict[Key, Arrangement]
    tape: Tape
    structure: Any
    """What the model returns, with an `Output` for each tensor."""

    @property
    def outputs(self) -> list[Output]:
        return [leaf for leaf in tree_leaves(self.structure) if isinstance(leaf, Output)]

    @property
    def arrangements(self) -> dict[Key, Arrangement]:
        return self.encrypted | self.tape.inputs

    @property
    def lead(self) -> Arrangement:
        """Any encrypted input: all have the same rows."""
        return next(iter(self.encrypted.values()))

    def rows(self, tensors: Mapping[Key, torch.Tensor]) -> list[Floats]:
        """The graph's inputs for a call in the clear."""
        batch = common_batch(self.arrangements, tensors)
        return [
            float_rows(arrangement, tensors[key]) for key, arrangement in self.encrypted.items()
        ] + self.tape.replay(tensors, batch)

    def with_batch(self, tensors: Mapping[Key, torch.Tensor], batch: int) -> dict[Key, torch.Tensor]:
        return _with_batch(self.arrangements, tensors, batch)

    def assemble(self, results: list[Any]) -> Any:
        by_output = dict(zip(self.outputs, results, strict=True))
        return tree_map_only(Output, by_output.__getitem__, self.structure)


def _with_batch(
    arrangements: Mapping[Key, Arrangement], tensors: Mapping[Key, torch.Tensor], batch: int
) -> dict[Key, torch.Tensor]:
    return {
        key: resized(tensors[key], a.row_dims[0], batch) if a.row_dims else tensors[key].clone()
        for key, a in arrangements.items()
    }


def trace(
    network: Any,
    signature: Signature,
    example: Mapping[Key, torch.Tensor],
    arrangements: Mapping[Key, Arrangement],
    batch: int,
) -> tuple[Graph, Interface]:
    """Raises `RowsMix` unless the rows of `arrangements` are independent, and all treated alike."""
    tensors = _with_batch(arrangements, example, batch)
    encrypted = {key: arrangements[key] for key in signature.encrypted}
    lead = next(iter(encrypted.values()))
    tape = Tape({key: arrangements[key] for key in signature.plain}, batch)
    recorder = Recorder(Rows(lead.rows_for(batch), lanes=0), tape)

    inputs = {key: Node(arrangement.features) for key, arrangement in encrypted.items()}
    values: dict[Key, Any] = {key: tape.track(tensors[key]) for key in signature.plain}
    for key, node in inputs.items():
        index = encrypted[key].index(recorder.rows.number, np.arange(node.features), node.features)
        values[key] = Operand(View(NodeStore(recorder, node), index), tensors[key].dtype)

    try:
        with recorder.following(network):
            returned = signature.call(network, values)
    except Exception as error:
        _refuse_unsupported(recorder, error)
        raise
    _refuse_unsupported(recorder)

    leaves = tree_leaves(returned)
    nodes = tuple(
        leaf.contents.store.node
        for leaf in leaves
        if isinstance(leaf, Operand) and isinstance(leaf.contents.store, NodeStore)
    )
    if not nodes or not all(isinstance(leaf, Operand | bool | int | float | str | None) for leaf in leaves):
        kinds = sorted(
            {
                "Tensor" if isinstance(leaf, Recorded) else type(leaf).__name__
                for leaf in leaves
                if not isinstance(leaf, Operand)
            }
        )
        raise HemmError(
            f"The model returns {kinds}. Return only tensors that depend on an encrypted input, or containers of them."
        )
    row_shape = [lead.shape_for(batch)[dim] for dim in lead.row_dims]
    structure = tree_map_only(Operand, lambda x: _output(x, row_shape), returned)
    return Graph((*inputs.values(), *recorder.variables), nodes), Interface(signature, encrypted, tape, structure)


def _refuse_unsupported(recorder: Recorder, cause: Exception | None = None) -> None:
    if recorder.unsupported:
        places = "".join(f"\n  - {problem}" for problem in dict.fromkeys(recorder.unsupported))
        raise UnsupportedError(
            f"The model cannot run on encrypted data:{places}\n"
            "Replace these with supported operations, or apply them on the client before or after the model."
        ) from cause


def _output(operand: Operand, row_shape: list[int]) -> Output:
    index, store = operand.contents.index, operand.contents.store
    for row_dims in permutations(range(index.ndim), len(row_shape)):
        arrangement = Arrangement(tuple(index.shape), row_dims)
        if [index.shape[dim] for dim in row_dims] == row_shape:
            columns = arrangement.to_rows(index)[0].numpy() % store.features
            if arrangement.index(store.rows.number, columns, store.features).equal(index):
                return Output(arrangement, columns, operand.dtype)
    raise RowsMix("an output does not keep the batch as a dimension")
