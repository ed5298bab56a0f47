"""A tensor from a file only claims to be an input of a model. These are the checks of that claim."""

from dataclasses import replace

import numpy as np
import torch

from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.compiler.spec import Origin, ProductSpec, Spec
from hemm_torch.tensor.encrypted import EncryptedTensor
from hemm_torch.tensor.matrix_store import MatrixStore
from hemm_torch.tensor.store import Rows


def keys_serve(evaluator: Evaluator, spec: Spec) -> bool:
    """They may have further rotations, as the layers of a hybrid share keys."""
    held, wanted = evaluator.request, spec.keys
    return (
        evaluator.parameters == spec.parameters
        and replace(held, rotations={}) == replace(wanted, rotations={})
        and all(held.rotations.get(step, 0) >= limbs for step, limbs in wanted.rotations.items())
    )


def is_as_encrypted(tensor: EncryptedTensor, origin: Origin, spec: Spec) -> bool:
    """Whether all but its ciphertexts are what `encrypt` gives."""
    store, wanted = tensor.store, spec.inputs[origin.key]
    if (batch := wanted.arrangement.batch_of(tuple(tensor.shape))) is None or not keys_serve(store.evaluator, spec):
        return False
    rows, found = wanted.arrangement.rows_for(batch), (store.rows, store.features, store.ciphertexts.level, store.unit)
    if isinstance(spec, ProductSpec):
        features = wanted.arrangement.features
        fits = isinstance(store, MatrixStore) and store.layouts == spec.layouts[origin.key] and origin.packing == 0
        if not fits or found != (Rows(rows, 1), features, 1, 1.0):
            return False
        return torch.equal(tensor.contents.index, wanted.arrangement.index(rows, np.arange(features), features))
    if origin.packing >= len(spec.packings):
        return False
    packing = spec.packings[origin.packing]
    tiling = packing.tilings[origin.key]
    if found != (Rows(rows, packing.lanes), tiling.size, packing.level, wanted.unit) or store.junk:
        return False
    sizes = wanted.sizes and np.array(wanted.sizes)[slice(None) if tiling.sources is None else tiling.sources]
    same_sizes = np.array_equal(np.asarray(store.sizes), np.asarray(sizes))
    return same_sizes and torch.equal(tensor.contents.index, wanted.arrangement.index(rows, tiling.places, tiling.size))
