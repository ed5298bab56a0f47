"""Makes results smaller before they are sent, by dropping the primes that only further products would need."""

from dataclasses import replace
from functools import cache
from typing import Any

from torch.utils._pytree import tree_map_only

from hemm_torch.backends.evaluator import Ciphertexts
from hemm_torch.tensor import EncryptedTensor, View
from hemm_torch.tensor.ciphertext_store import CiphertextStore


def at_lowest_modulus(outputs: Any) -> Any:
    """Brings each encrypted output to level 0 where its values fit there. The deepest one is there already."""
    lowered = cache(_lowered)
    return tree_map_only(
        EncryptedTensor, lambda x: EncryptedTensor(View(lowered(x.store), x.contents.index), x.dtype), outputs
    )


def _lowered(store: CiphertextStore) -> CiphertextStore:
    evaluator, x, parameters = store.evaluator, store.ciphertexts, store.evaluator.parameters
    if x.level == 0:
        return store
    if parameters.scheme != "ckks":
        return replace(store, ciphertexts=evaluator.lower(x, 0))
    # Dropping primes adds no noise, as a rescale would. The unit makes up for the other scale.
    growth = parameters.scales[x.level] / parameters.scales[0]
    if store.junk or 2 * store.bound * growth > parameters.capacity:
        return store
    items = evaluator.backend.truncate(x.items, parameters.limbs(0))
    return replace(store, ciphertexts=Ciphertexts(items, 0), unit=store.unit / growth, bound=store.bound * growth)
