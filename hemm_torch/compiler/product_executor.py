"""Runs a model that is one product in a coefficient format."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, TypeAlias
from weakref import ref

import numpy as np
import torch

from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.compiler.arrangement import common_batch
from hemm_torch.compiler.executor import Runner
from hemm_torch.compiler.plan import Step
from hemm_torch.compiler.signature import Key
from hemm_torch.compiler.single_product import SingleProduct
from hemm_torch.core.sparse import Floats
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientAlgorithm
from hemm_torch.tensor.encrypted import EncryptedTensor, decrypted_as
from hemm_torch.tensor.matrix_store import Layout, MatrixStore
from hemm_torch.tensor.view import View

Multiplier: TypeAlias = Callable[[Evaluator, int, list[tuple[Any, ...]]], list[Ciphertext]]
"""Takes the keys, the rows of a left factor, and the factors of each product but for the weights."""


class Preparations:
    """What each client's keys and the weights give. Past the budget, those of the earliest clients are dropped."""

    def __init__(self, budget: int) -> None:
        self.budget, self._lock = budget, threading.Lock()
        self._entries: dict[ref[Evaluator], Ciphertext] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Preparations, (self.budget,)

    def get(self, evaluator: Evaluator, prepare: Callable[[], Ciphertext | None]) -> Ciphertext | None:
        """By the keys themselves, as a file of keys may claim another client's id."""
        with self._lock:
            self._entries = {owner: x for owner, x in self._entries.items() if owner() is not None}
            if (prepared := self._entries.pop(ref(evaluator), None) or prepare()) is not None:
                while self._entries and (len(self._entries) + 1) * 2 * prepared.b.nbytes > self.budget:
                    del self._entries[next(iter(self._entries))]
                self._entries[ref(evaluator)] = prepared
            return prepared


@dataclass(frozen=True, eq=False)
class ProductExecutor(Runner):
    product: SingleProduct
    algorithm: CoefficientAlgorithm
    bound: float
    gemm: Gemm
    preparations: Preparations

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def run(
        self, values: Mapping[Key, Any], progress: Callable[[Step], object] | None, multiply: Multiplier | None = None
    ) -> Any:
        """`multiply` computes the products elsewhere."""
        interface, product = self.interface, self.product
        stores = [self._checked(key, values[key])[0] for key in interface.encrypted]
        evaluator, rows = stores[0].evaluator, stores[0].rows
        for store in stores:
            evaluator.require_same_keys(store.evaluator)
        tensors = self._plain_tensors(values) | {key: values[key] for key in interface.encrypted}
        batch = common_batch(interface.arrangements, tensors)
        self.gemm.require_device()

        stacks = [store.stacks() for store in stores if isinstance(store, MatrixStore)]
        plain = self._plain_rows(tensors, batch)
        factors = [
            next(stacks[position]) if position < len(stores) else window.take(plain[position - len(stores)])
            for position, window in product.sources
        ]
        n = product.result.shape(rows.number)[1]
        results = (multiply or self._multiply)(evaluator, n, list(zip(*factors, strict=True)))
        for result, bias in zip(results, self._biases(rows.number), strict=False):
            result.basis.add(result.b, bias)
        if progress:
            progress(self.plan.steps[0])

        features, unit = product.result.features, product.factor
        layouts = (Layout(product.result, self.algorithm.formats.result),)
        store = MatrixStore(
            evaluator, Ciphertexts(results, 0), rows, features, unit, self.bound / abs(unit), layouts=layouts
        )
        index = torch.arange(rows.number * features).reshape(rows.number, features)
        return interface.assemble(
            [EncryptedTensor(View(store, output.shaped(index, batch)), output.dtype) for output in interface.outputs]
        )

    def emulate(self, values: Mapping[Key, Any], *, noisy: bool) -> Any:
        interface, inputs = self.interface, self.graph_inputs(values)
        rows = self.product.evaluate(inputs)
        if noisy:
            rows += np.random.default_rng().normal(0, abs(self.product.factor) * self.algorithm.deviation, rows.shape)
        batch = len(rows) // interface.lead.rows_for(1)
        return interface.assemble(
            [decrypted_as(output.shaped(torch.from_numpy(rows), batch), output.dtype) for output in interface.outputs]
        )

    def right_factor(self, evaluator: Evaluator, y: Any = None) -> tuple[Any, Ciphertext | None]:
        """A ciphertext, a plain input or by default the weights, as the last arguments of `algorithm.multiply`."""
        algorithm, keys = self.algorithm, evaluator.keys
        if isinstance(y, Ciphertext):
            return y, None
        if y is None:
            weights = self._weights
            prepared = self.preparations.get(evaluator, lambda: algorithm.prepare(keys, self.gemm, weights))
        else:
            weights = algorithm.encode(y)
            prepared = algorithm.prepare(keys, self.gemm, weights)
        return weights, prepared

    def _multiply(self, evaluator: Evaluator, n: int, products: list[tuple[Any, ...]]) -> list[Ciphertext]:
        return [
            self.algorithm.multiply(evaluator.keys, self.gemm, x, n, *self.right_factor(evaluator, *y))
            for x, *y in products
        ]

    @cached_property
    def _weights(self) -> Floats:
        assert self.product.weights is not None
        return self.algorithm.encode(self.product.weights)

    @cached_property
    def _biases(self) -> Callable[[int], list[Floats]]:
        """For each product of that many rows. It keeps those of the latest call."""
        product, form = self.product, self.algorithm.formats.result

        def encoded(rows: int) -> list[Floats]:
            if not product.bias.any():
                return []
            bias = np.broadcast_to(product.bias / product.factor, (rows, product.result.features))
            return [form.encode(matrix) for matrix in product.result.take(bias)]

        return lru_cache(maxsize=1)(encoded)
