"""One node of a whole graph, compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hemm_torch.backends.additive.backend import AdditiveBackend, rounded
from hemm_torch.backends.additive.circuit import Circuit
from hemm_torch.backends.protocol import Ciphertext, KeyMaterial
from hemm_torch.compiler.graph import Linear, Node, Sum
from hemm_torch.core.sparse import Floats, Indices, Matrix

EncryptedRows: TypeAlias = NDArray[np.object_]


def as_rows(items: Sequence[Ciphertext], features: int) -> EncryptedRows:
    return np.fromiter(items, dtype=object, count=len(items)).reshape(-1, features)


def as_map(node: Node) -> tuple[Matrix, Indices]:
    """A matrix, and the groups that it applies to among the features of all sources, side by side."""
    if isinstance(node, Linear):
        return node.weights, np.arange(node.sources[0].features)[None] if node.groups is None else node.groups
    assert isinstance(node, Sum)
    groups = np.arange(len(node.sources) * node.features).reshape(-1, node.features).T
    return Matrix.from_dense(np.array([node.factors])), groups


@dataclass(frozen=True, eq=False)
class Layer:
    circuit: Circuit
    groups: Indices
    bias: Floats

    def run(self, backend: AdditiveBackend, keys: KeyMaterial, sources: Sequence[EncryptedRows]) -> EncryptedRows:
        rows, features = len(sources[0]), len(self.bias)
        items = np.concatenate(sources, axis=1)[:, self.groups].ravel()
        # A circuit that takes several vectors has its last run filled up with repeats.
        filled = np.resize(items, len(items) + -len(items) % self.circuit.inputs)
        results = backend.evaluate(keys, self.circuit, filled.tolist())[: rows * features]
        return as_rows(backend.shift(keys, results, rounded(self.bias)) if self.bias.any() else results, features)
