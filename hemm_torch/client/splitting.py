"""Gets the good rows of a batch from a server, although some rows of it are out of range."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.client.client import Client
from hemm_torch.client.decryption import Decrypted
from hemm_torch.client.public_keys import warn_of_clipping
from hemm_torch.core import Indices, OutOfRange
from hemm_torch.model.arrangement import common_batch
from hemm_torch.model.signature import Key, Signature, as_tensor, describe, is_plain, plain
from hemm_torch.tensor import with_nan


@dataclass(frozen=True)
class SplittingCall:
    """One call, whose flagged items come back as nan. Items that an outlier has spoiled are sent again, in halves."""

    client: Client
    signature: Signature
    run: Callable[[Any], Any]
    clips: bool

    def __call__(self, values: Mapping[Key, Any]) -> Any:
        spec = self.client.spec
        tensors = {key: as_tensor(values[key], describe(key)) for key in spec.inputs}
        batch = common_batch({key: wanted.arrangement for key, wanted in spec.inputs.items()}, tensors)
        rows, errors = spec.rows(tensors)
        refusal = OutOfRange.merged(errors, spec.rows_per_item) if errors else None
        if refusal:
            values = {**values, **{key: spec.inputs[key].tensor(own) for key, own in rows.items()}}
        if refusal and self.clips:
            warn_of_clipping(refusal)
            refusal = None
        items = np.arange(batch)
        good = np.setdiff1d(items, np.array(refusal.rows if refusal else [], np.int64))
        # A good item takes the place of each refused one, which might spoil the others even when clipped.
        whole = self._sent(values, batch, np.where(np.isin(items, good), items, good[0] if len(good) else items))
        results = {leaf: leaf.with_nan().clone() for leaf in _leaves(whole)}

        def retry(spoiled: Indices) -> None:
            for half in np.array_split(spoiled, 2) if len(spoiled) > 1 else ():
                parts = _leaves(self._sent(values, batch, half))
                for (leaf, result), part in zip(results.items(), parts, strict=True):
                    result[torch.isin(leaf.items, torch.from_numpy(half))] = part.with_nan()[part.items < len(half)]
                retry(half[_spoiled(parts, np.arange(len(half)))])

        retry(_spoiled(list(results), good))
        if refusal:
            flagged = torch.tensor(refusal.rows)
            results = {leaf: with_nan(x, torch.isin(leaf.items, flagged), refusal) for leaf, x in results.items()}
        return tree_map_only(Decrypted, results.__getitem__, whole)

    def _sent(self, values: Mapping[Key, Any], batch: int, items: Indices) -> Any:
        """Runs these items of the batch, and returns a `Decrypted` for each result."""
        lead, chosen = next(iter(self.client.spec.inputs.values())).arrangement, dict(values)
        index = torch.from_numpy(np.resize(items, max(len(items), lead.least_batch)))
        for key in (*self.signature.encrypted, *self.signature.plain) if lead.row_dims else ():
            is_public, dim = key in self.signature.plain, lead.row_dims[0]
            x = as_tensor(values[key], describe(key), plain=is_public)
            x = x.index_select(dim, index) if x.shape[dim : dim + 1] == (batch,) else x
            chosen[key] = plain(x) if is_plain(values[key]) else x
        return self.client._decrypted(self.run(self.client._encrypt_prepared(chosen)))


def _leaves(results: Any) -> list[Decrypted]:
    return [leaf for leaf in tree_leaves(results) if isinstance(leaf, Decrypted)]


def _spoiled(results: list[Decrypted], among: Indices) -> Indices:
    return among[np.isin(among, [item for result in results for item in result.spoiled])]
