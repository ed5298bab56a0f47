"""Runs the circuits of a model on the tensors of a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hemm_torch.backends.additive.backend import AdditiveBackend
from hemm_torch.backends.evaluator import Ciphertexts
from hemm_torch.compiler.additive.layer import Layer, as_rows
from hemm_torch.compiler.additive.quantization import WholeGraph
from hemm_torch.compiler.arrangement import common_batch
from hemm_torch.compiler.executor import Runner
from hemm_torch.compiler.graph import Node
from hemm_torch.compiler.plan import Step
from hemm_torch.compiler.ranges import RECALIBRATE
from hemm_torch.compiler.signature import Key
from hemm_torch.compiler.tracing import Output
from hemm_torch.core.sparse import Floats
from hemm_torch.tensor.ciphertext_store import CiphertextStore
from hemm_torch.tensor.encrypted import EncryptedTensor, decrypted_as
from hemm_torch.tensor.view import View


@dataclass(frozen=True, eq=False)
class AdditiveExecutor(Runner):
    whole: WholeGraph
    layers: list[Layer]
    """One for each node."""
    rounds_plain_inputs: bool

    def run(self, values: Mapping[Key, Any], progress: Callable[[Step], object] | None) -> Any:
        interface, graph, units = self.interface, self.whole.graph, self.whole.units
        stores = [self._checked(key, values[key])[0] for key in interface.encrypted]
        evaluator, backend = stores[0].evaluator, stores[0].evaluator.backend
        assert isinstance(backend, AdditiveBackend)
        for store in stores:
            evaluator.require_same_keys(store.evaluator)
        tensors = self._plain_tensors(values) | {key: values[key] for key in interface.encrypted}
        batch = common_batch(interface.arrangements, tensors)

        plain = zip(graph.inputs[len(stores) :], self._plain_rows(tensors, batch), strict=True)
        inputs = [store.ciphertexts for store in stores]
        inputs += [evaluator.encrypt((rows / units[node]).reshape(-1, 1), 0) for node, rows in plain]
        results = {node: as_rows(x.items, node.features) for node, x in zip(graph.inputs, inputs, strict=True)}
        for node, layer, step in zip(graph.nodes, self.layers, self.plan.steps, strict=True):
            results[node] = layer.run(backend, evaluator.keys, [results[source] for source in node.sources])
            if progress:
                progress(step)

        def tensor(node: Node, output: Output) -> EncryptedTensor:
            ciphertexts, bound = Ciphertexts(results[node].ravel().tolist(), 0), evaluator.parameters.capacity
            store = CiphertextStore(evaluator, ciphertexts, stores[0].rows, node.features, units[node], bound)
            index = torch.arange(results[node].size).reshape(results[node].shape)
            return EncryptedTensor(View(store, output.shaped(index, batch)), output.dtype)

        return interface.assemble(list(map(tensor, graph.outputs, interface.outputs)))

    def emulate(self, values: Mapping[Key, Any], *, noisy: bool) -> Any:
        interface, inputs = self.interface, self.graph_inputs(values)
        batch = len(inputs[0]) // interface.lead.rows_for(1)
        results = zip(interface.outputs, self.whole.evaluate(inputs), strict=True)
        return interface.assemble(
            [decrypted_as(output.shaped(torch.from_numpy(rows), batch), output.dtype) for output, rows in results]
        )

    def _plain_rows(self, tensors: Mapping[Key, torch.Tensor], batch: int) -> list[Floats]:
        if not self.rounds_plain_inputs:
            return super()._plain_rows(tensors, batch)
        results = self.interface.tape.replay(tensors, batch)
        for rows, allowed in zip(results, self.plain_ranges, strict=True):
            allowed.require("What the model computes from its plain inputs", rows, RECALIBRATE)
        return results
