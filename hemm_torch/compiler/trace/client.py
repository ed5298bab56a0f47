"""The client's side of a trace: which inputs it works on itself, and what it encrypts in their place."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any

import torch

from hemm_torch.compiler.trace.labels import distinct_labels
from hemm_torch.compiler.trace.private import Private
from hemm_torch.compiler.trace.recorded import Recording
from hemm_torch.compiler.trace.recorder import NodeStore, Recorder, RowsMix
from hemm_torch.ir.graph import Node
from hemm_torch.model.arrangement import Arrangement
from hemm_torch.model.signature import Key, Signature
from hemm_torch.tensor import Call, Operand, View

MOST_ROWS_ON_THE_SERVER = 4096


@dataclass
class TracedClient:
    recorder: Recorder
    recording: Recording
    lead: Arrangement
    lookup: str
    lookups: int = 0
    """How many the model has made."""
    tables: dict[str, torch.Size] = field(default_factory=dict)
    """The shapes of those that go into the spec, by the name of their layer."""

    def private(self, key: Key, value: torch.Tensor) -> Private:
        """Returns the stand-in for an input."""
        x: Private = Private(value, self.recording)
        x.client, x.key, x.labels = self, key, distinct_labels(value, torch.tensor(1 + x.register))
        return x

    def encrypted(self, x: Private) -> Operand:
        row_shape = [self.lead.shape_for(self.recording.batch)[dim] for dim in self.lead.row_dims]
        for dims in (self.lead.row_dims, *permutations(range(x.ndim), len(row_shape))):
            if [x.shape[dim] if dim < x.ndim else 0 for dim in dims] == row_shape:
                arrangement = Arrangement(tuple(x.shape), dims)
                store = self._store.variable(arrangement.to_rows(x))
                index = arrangement.from_rows(torch.arange(x.numel()).reshape(store.rows.number, -1))
                return Operand(View(store, index), x.dtype)
        raise RowsMix("it mixes the rows of the batch")

    def looks_up_itself(self, table: torch.Tensor) -> bool:
        self.lookups += 1
        if self.lookup == "server" or (self.lookup == "auto" and len(table) <= MOST_ROWS_ON_THE_SERVER):
            return False
        self.tables[self.recorder.name or ""] = table.shape
        return True

    def perform(self, call: Call, run: Callable[[], Any]) -> Any:
        self.lookups += call.function is torch.nn.functional.one_hot
        return self._store.perform(call, run)

    def served(self, signature: Signature, sent: Mapping[Node, Private]) -> tuple[Signature, dict[Key, Arrangement]]:
        """Returns how the server is called, and the key and the shape of each value that the client has prepared.

        The first value that comes from an input has the key of that. The later ones have a number after it.
        """
        counts, parts = Counter[Key](), {}
        row_shape = [self.lead.shape[dim] for dim in self.lead.row_dims]
        for node, x in sent.items():
            part = Arrangement((*row_shape, *node.shape), tuple(range(len(row_shape))))
            parts[f"{x.key}.{counts[x.key]}" if counts[x.key] else x.key] = part
            counts[x.key] += 1
        keys = [key for key in signature.keys if key not in self.recording.inputs or key in parts]
        keys += [key for key in parts if key not in keys]
        direct = [key for key in signature.encrypted if key not in self.recording.inputs]
        kind = "tuple" if signature.kind == "tensor" and len(keys) > 1 else signature.kind
        return replace(signature, kind=kind, keys=tuple(keys), encrypted=(*direct, *parts)), parts

    @property
    def _store(self) -> NodeStore:
        return NodeStore(self.recorder, Node((1,)))


def warn_of_tables(tables: Mapping[str, torch.Size]) -> None:
    if tables:
        listed = ", ".join(f"{name} ({shape[0]:,} rows)" for name, shape in tables.items())
        warnings.warn(
            f"The spec holds the table of {listed}, so every client can read it. Pass lookup='client' if that is "
            "meant, or lookup='server' to keep it private, at the cost of far larger requests.",
            stacklevel=5,
        )
