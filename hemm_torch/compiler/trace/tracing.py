"""Runs a model's own `forward` on symbolic tensors, to get its graph."""

from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.compiler.trace.recorder import NodeStore, Recorder, RowsMix
from hemm_torch.core import HemmError, UnsupportedError
from hemm_torch.ir.graph import Graph, Node
from hemm_torch.model.arrangement import Arrangement
from hemm_torch.model.interface import Interface, Output, with_batch
from hemm_torch.model.plain_program import PlainProgram, Recorded
from hemm_torch.model.signature import Key, Signature
from hemm_torch.tensor import Operand, Rows, View


def trace(
    network: Any,
    signature: Signature,
    example: Mapping[Key, torch.Tensor],
    arrangements: Mapping[Key, Arrangement],
    batch: int,
) -> tuple[Graph, Interface]:
    """Traces at this batch size. It raises `RowsMix` unless the rows are independent, and all treated alike."""
    tensors = with_batch(arrangements, example, batch)
    encrypted = {key: arrangements[key] for key in signature.encrypted}
    lead = next(iter(encrypted.values()))
    plain_program = PlainProgram({key: arrangements[key] for key in signature.plain}, batch)
    recorder = Recorder(Rows(lead.rows_for(batch), lanes=0), plain_program)

    inputs = {key: Node(tuple(arrangement.feature_shape)) for key, arrangement in encrypted.items()}
    values: dict[Key, Any] = {key: plain_program.track(tensors[key]) for key in signature.plain}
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
    stores = [leaf.contents.store for leaf in leaves if isinstance(leaf, Operand)]
    nodes = tuple(store.node for store in stores if isinstance(store, NodeStore))
    if not nodes or not all(isinstance(leaf, Operand | bool | int | float | str | None) for leaf in leaves):
        plain = (leaf for leaf in leaves if not isinstance(leaf, Operand))
        kinds = sorted({"Tensor" if isinstance(leaf, Recorded) else type(leaf).__name__ for leaf in plain})
        raise HemmError(
            f"The model returns {kinds}. Return only tensors that depend on an encrypted input, or containers of them."
        )
    row_shape = [lead.shape_for(batch)[dim] for dim in lead.row_dims]
    structure = tree_map_only(Operand, lambda x: _output(x, row_shape), returned)
    graph = Graph((*inputs.values(), *recorder.variables), nodes)
    return graph, Interface(signature, encrypted, plain_program, structure)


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
