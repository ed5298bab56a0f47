"""Spreads a batch over workers, in whole blocks of ciphertexts. That takes no homomorphic operation."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.deploy.ray.dispatch import Dispatch
from hemm_torch.model.arrangement import Arrangement, common_batch
from hemm_torch.model.compiled import Compiled
from hemm_torch.model.signature import Key
from hemm_torch.tensor import EncryptedTensor, View
from hemm_torch.tensor.ciphertext_store import CiphertextStore

# Ray spends milliseconds on a task. Longer ones would balance worse, and lose more with a worker.
TASK_SECONDS = 0.5


@dataclass(frozen=True)
class _Part:
    """A tensor without its index, which can be as large as its ciphertexts and follows from that of one item."""

    store: CiphertextStore
    first: torch.Tensor
    dtype: torch.dtype
    origin: object

    @staticmethod
    def of(x: EncryptedTensor, arrangement: Arrangement, batch: int) -> _Part:
        index = x.contents.index.reshape(arrangement.shape_for(batch))
        return _Part(x.store, _items(index, arrangement, 0, 1), x.dtype, x.origin)

    def rows(self, start: int, stop: int) -> _Part:
        """Returns these rows, of which `start` must begin a block."""
        (number, lanes), ciphertexts = self.store.rows, self.store.ciphertexts
        tiles = len(ciphertexts.items) // math.ceil(number / lanes)
        items = ciphertexts.items[start // lanes * tiles : math.ceil(stop / lanes) * tiles]
        return replace(self, store=_with(self.store, replace(ciphertexts, items=items), stop - start))

    @staticmethod
    def joined(parts: Sequence[_Part], join: Callable[[tuple[CiphertextStore, ...]], CiphertextStore]) -> _Part:
        return replace(parts[0], store=join(tuple(part.store for part in parts)))

    def tensor(self, arrangement: Arrangement, batch: int) -> EncryptedTensor:
        index = self.first
        if arrangement.row_dims:
            offsets = torch.arange(batch) * arrangement.rows_for(1) * self.store.features
            index = index + offsets.reshape(-1, *[1] * (index.ndim - arrangement.row_dims[0] - 1))
        return EncryptedTensor(View(self.store, index), self.dtype, self.origin)


def _with(store: CiphertextStore, ciphertexts: Ciphertexts, rows: int) -> CiphertextStore:
    return replace(store, ciphertexts=ciphertexts, rows=store.rows._replace(number=rows))


def run_batch(compiled: Compiled, values: Mapping[Key, Any], dispatch: Dispatch) -> Any:
    interface = compiled.interface
    plain = compiled.plain_tensors(values)
    batch = common_batch(interface.arrangements, {**values, **plain})
    # A worker would count the rows from the start of its own part.
    compiled.require_in_range(compiled.plain_rows(plain, batch)[1])
    parts = {key: _Part.of(values[key], arrangement, batch) for key, arrangement in interface.encrypted.items()}
    cuts, rows = _cuts(compiled, values[next(iter(parts))], batch, dispatch.workers), interface.lead.rows_for(1)

    def task(start: int, stop: int) -> list[Any]:
        encrypted = {key: part.rows(start * rows, stop * rows) for key, part in parts.items()}
        others = {key: _items(x, interface.arrangements[key], start, stop) for key, x in plain.items()}
        return [dispatch.put((encrypted, others, stop - start))]

    @cache  # All outputs share their evidence.
    def join(stores: tuple[CiphertextStore, ...]) -> CiphertextStore:
        whole = _with(stores[0], Ciphertexts.join([x.ciphertexts for x in stores]), batch * rows)
        evidence = zip(*(store.evidence for store in stores), strict=True)
        return replace(
            whole, evidence=tuple(own[0]._replace(store=join(tuple(x.store for x in own))) for own in evidence)
        )

    results = dispatch.map(_run_part, (task(*ends) for ends in pairwise(cuts)), len(cuts) - 1)
    tensors = []
    for output, *pieces in zip(interface.outputs, *results, strict=True):
        tensor = _Part.joined(pieces, join).tensor(output.arrangement, batch)
        tensors.append(tensor if batch > 1 or output.single_shape is None else tensor.reshape(output.single_shape))
    return interface.assemble(tensors)


def _run_part(compiled: Compiled, _: Evaluator, task: tuple[dict[Key, _Part], dict[Key, Any], int]) -> list[_Part]:
    (parts, plain, batch), interface = task, compiled.interface
    values = plain | {key: part.tensor(interface.encrypted[key], batch) for key, part in parts.items()}
    tensors = [leaf for leaf in tree_leaves(compiled.run(values)) if isinstance(leaf, EncryptedTensor)]
    return [_Part.of(x, output.arrangement, batch) for x, output in zip(tensors, interface.outputs, strict=True)]


def _cuts(compiled: Compiled, x: Any, batch: int, workers: int) -> list[int]:
    """Returns places in the batch where both an item and a block begin, for about as many tasks on each worker."""
    rows, lanes = compiled.interface.lead.rows_for(1), x.store.rows.lanes
    grain = math.lcm(rows, lanes) // rows
    least = max(arrangement.least_batch for arrangement in compiled.interface.arrangements.values())
    grain *= math.ceil(least / grain)
    grains = max(1, batch // grain + (batch % grain >= least))
    schedule = compiled.plan.schedules[x.origin.packing]
    seconds = sum(step.seconds for step in schedule.steps) * batch * rows / schedule.lanes
    tasks = min(grains, workers * max(1, round(seconds / workers / TASK_SECONDS)))
    return [grains * task // tasks * grain for task in range(tasks)] + [batch]


def _items(tensor: torch.Tensor, arrangement: Arrangement, start: int, stop: int) -> torch.Tensor:
    """Returns a copy of these items, since a view is pickled with all of its storage."""
    return (tensor.narrow(arrangement.row_dims[0], start, stop - start) if arrangement.row_dims else tensor).clone()
