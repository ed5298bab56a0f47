"""OpenFHE's own bootstrapping, under a uniform secret.

It needs a context for an encapsulated sparse secret, as its series for a uniform one is too deep for a secure ring.
"""

from functools import cache
from typing import Any

from hemm_torch.backends.openfhe.keys import OpenFheKeys, split_at_tag
from hemm_torch.backends.openfhe.library import library, refusing
from hemm_torch.backends.openfhe.recipe import BABY_STEPS, NOMINAL_BITS, Recipe
from hemm_torch.backends.protocol import Ciphertext, Secret


@cache
def set_up(context: Any, recipe: Recipe) -> None:
    """Once for each context, which backends share: a second time would discard its plaintexts."""
    openfhe = library()
    context.Enable(openfhe.ADVANCEDSHE)
    context.Enable(openfhe.FHE)
    shrinkage = NOMINAL_BITS + recipe.ratio_bits
    context.EvalBootstrapSetup([recipe.stages] * 2, [BABY_STEPS] * 2, recipe.period, shrinkage, precompute=False)


def uniform_pair(context: Any, uniform_context: Any) -> tuple[Secret, Any]:
    """A secret and a public key, moved over from a context for uniform secrets on the same primes.

    The context's own secret would have only 192 coefficients that are not zero, which the security table excludes.
    """
    openfhe, own, uniform = library(), context.KeyGen(), uniform_context.KeyGen()

    def moved(key: Any, sample: Any) -> bytes:
        return split_at_tag(sample)[0] + split_at_tag(key)[1]

    return (
        openfhe.DeserializePrivateKeyString(moved(uniform.secretKey, own.secretKey), openfhe.BINARY),
        openfhe.DeserializePublicKeyString(moved(uniform.publicKey, own.publicKey), openfhe.BINARY),
    )


@refusing("bootstrap this ciphertext", "Use keys that were made for this model.")
def bootstrapped(context: Any, recipe: Recipe, keys: OpenFheKeys, x: Ciphertext) -> Ciphertext:
    """The result still lacks its last rescale."""
    slots, x = x.GetSlots(), x.Clone()
    x.SetSlots(recipe.period)
    with keys.lent(context):
        _encode_transforms(context, recipe)
        result = context.EvalBootstrap(x)
    result.SetSlots(slots)
    return result


@cache
def _encode_transforms(context: Any, recipe: Recipe) -> None:
    """On first use, since a client has no need of them."""
    context.EvalBootstrapPrecompute(recipe.period)
