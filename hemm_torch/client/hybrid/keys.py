"""Gives each layer of a hybrid model a client, with as few sets of keys as the layers' parameters allow."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce

from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.client.client import Client
from hemm_torch.core import HemmError
from hemm_torch.model.spec import Spec


def clients_for(specs: Mapping[str, Spec], source: Client | Callable[[Spec], Client]) -> dict[str, Client]:
    """Returns a client for each layer. `source` is a client whose keys they all use, or a function that makes one."""
    if isinstance(source, Client):
        return {name: _sharing_keys(source, name, spec) for name, spec in specs.items()}
    clients: dict[str, Client] = {}
    for name, spec in specs.items():
        if name not in clients:
            group = {other: specs[other] for other in specs if _can_share_keys(spec, specs[other])}
            keys = reduce(KeyRequest.merged, (member.keys for member in group.values()), KeyRequest())
            shared = source(replace(spec, keys=keys))
            if not isinstance(shared, Client):
                raise HemmError(f"client returned a {type(shared).__name__}. Make it return hemm.Client(spec).")
            clients |= {member: _sharing_keys(shared, member, wanted) for member, wanted in group.items()}
    return clients


def _can_share_keys(a: Spec, b: Spec) -> bool:
    same_ring = (a.backend, a.parameters) == (b.backend, b.parameters)
    return same_ring and replace(a.keys, rotations={}) == replace(b.keys, rotations={})


def _sharing_keys(client: Client, name: str, spec: Spec) -> Client:
    if client.spec.signature is None:
        return client
    if not _can_share_keys(client.spec, spec) or client.spec.keys.merged(spec.keys) != client.spec.keys:
        raise HemmError(
            f"{name}: the client's keys were made for another model. Leave client=None, give a function that makes "
            "a client from a spec, or give general keys from hemm.Client(depth=..., bound=...)."
        )
    return client._with_spec(spec)
