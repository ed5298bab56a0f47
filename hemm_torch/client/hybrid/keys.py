"""The client's keys: as few sets as the layers' parameters allow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from hemm_torch.client.client import Client
from hemm_torch.compiler.spec import Spec
from hemm_torch.core.errors import HemmError


def clients_for(specs: Mapping[str, Spec], source: Client | Callable[[Spec], Client]) -> dict[str, Client]:
    """A client for each layer, with the keys of `source`, or with keys that it makes."""
    if isinstance(source, Client):
        return {name: _borrowing(source, name, spec) for name, spec in specs.items()}
    clients: dict[str, Client] = {}
    for name, spec in specs.items():
        if name not in clients:
            group = {other: specs[other] for other in specs if _can_share_keys(spec, specs[other])}
            shared = source(_with_all_rotations(list(group.values())))
            if not isinstance(shared, Client):
                raise HemmError(f"client returned a {type(shared).__name__}. Make it return hemm.Client(spec).")
            clients |= {member: _borrowing(shared, member, wanted) for member, wanted in group.items()}
    return clients


def _can_share_keys(a: Spec, b: Spec) -> bool:
    same_ring = (a.backend, a.parameters) == (b.backend, b.parameters)
    return same_ring and replace(a.keys, rotations={}) == replace(b.keys, rotations={})


def _with_all_rotations(specs: Sequence[Spec]) -> Spec:
    steps = sorted({step for spec in specs for step in spec.keys.rotations})
    rotations = {step: max(spec.keys.rotations.get(step, 0) for spec in specs) for step in steps}
    return replace(specs[0], keys=replace(specs[0].keys, rotations=rotations))


def _borrowing(client: Client, name: str, spec: Spec) -> Client:
    if client.spec.signature is None:
        return client
    if not _can_share_keys(client.spec, spec) or _with_all_rotations([client.spec, spec]).keys != client.spec.keys:
        raise HemmError(
            f"{name}: the client's keys were made for another model. Leave client=None, give a function that makes "
            "a client from a spec, or give general keys from hemm.Client(depth=..., bound=...)."
        )
    return client._with_spec(spec)
