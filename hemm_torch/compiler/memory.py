"""Predicts the memory of a plan, and refuses one that the machine cannot hold."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hemm_torch.backends.cache import plaintext_bytes
from hemm_torch.backends.protocol import Backend, KeyRequest
from hemm_torch.compiler.packing import Packing
from hemm_torch.compiler.plan import size
from hemm_torch.compiler.planner import Decisions
from hemm_torch.compiler.program import LinearOperation
from hemm_torch.core.errors import HemmError

# Python with PyTorch.
_PROCESS_BYTES = 2**29
# A weight is held by the network, and by the program as a double.
_WEIGHT_BYTES = 12
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def machine_bytes() -> float:
    """This machine's memory, or its container's. Infinite where the system does not tell."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits)


def peak_bytes(decisions: Decisions) -> int:
    """Of a server that runs one block of the packing that was asked for first."""
    return _least_bytes(decisions) + min(decisions.packer.cache_bytes, _encoded_bytes(decisions))


def within_memory(decisions: Decisions, memory_bytes: float | None) -> Decisions:
    """With fewer weights kept encoded, if that makes it fit."""
    memory = memory_bytes or machine_bytes()
    if peak_bytes(decisions) <= memory:
        return decisions
    if (least := _least_bytes(decisions)) > memory:
        keys = _key_bytes(decisions.packer.backend, decisions.keys)
        raise HemmError(
            f"This plan needs about {size(least)} of memory, {size(keys)} of it for keys, but "
            f"{'memory_bytes is' if memory_bytes else 'this machine has'} {size(int(memory))}. Tune for a smaller "
            "batch, lower the precision, or give memory_bytes= for a larger server."
        )
    packer = replace(decisions.packer, cache_bytes=int(memory - least))
    return replace(decisions, packer=packer, packings=[packer.repriced(packing) for packing in decisions.packings])


def require_room_for_keys(backend: Backend, request: KeyRequest) -> None:
    if request.rotations and (needed := _key_bytes(backend, request)) > (memory := machine_bytes()):
        raise HemmError(
            f"The keys of this spec need about {size(needed)} of memory, but this machine has {size(int(memory))}. "
            "Make them on a larger one."
        )


def _least_bytes(decisions: Decisions) -> int:
    packer, packing = decisions.packer, decisions.packings[0]
    layers = (x for x in packing.program.operations if isinstance(x, LinearOperation))
    return (
        _PROCESS_BYTES
        + _WEIGHT_BYTES * sum(len(layer.weights.values) for layer in layers)
        + _key_bytes(packer.backend, decisions.keys)
        + (packer.bootstrapper.nbytes if packer.bootstrapper else 0)
        + 2 * plaintext_bytes(packer.parameters, _most_limbs_held(decisions, packing))
    )


def _key_bytes(backend: Backend, request: KeyRequest) -> int:
    """In memory a residue takes a word, and no part is left as a seed."""
    parameters = backend.parameters
    sizes = (request.relinearization, *request.rotations.values())
    limbs = sum(len(parameters.digits(count)) * (count + len(parameters.special)) for count in sizes)
    return max(2 * plaintext_bytes(parameters, limbs), backend.key_size(request))


def _most_limbs_held(decisions: Decisions, packing: Packing) -> int:
    program, parameters = packing.program, decisions.parameters
    limbs = [parameters.limbs(program.depth - depth) for depth in program.depths]
    sizes = [tiling.tiles * count for tiling, count in zip(packing.blueprint.tilings, limbs, strict=True)]
    first, most = len(program.input_features), 0
    live = {*range(first), *program.outputs}
    for position, operation in reversed(list(enumerate(program.operations))):
        live |= {first + position, *operation.sources}
        within = packing.works[position].held * parameters.limbs(program.depth - min(program.entries(position)))
        most = max(most, within + sum(sizes[value] for value in live))
        live.discard(first + position)
    return most


def _encoded_bytes(decisions: Decisions) -> int:
    """Of all plaintexts, were they kept."""
    parameters, packing = decisions.parameters, decisions.packings[0]
    program = packing.program
    works = (
        decisions.packer.work(program.operations[i], program.entries(i), x, 0) for i, x in packing.routines.items()
    )
    return sum(
        counts.encodings * plaintext_bytes(parameters, parameters.limbs(program.depth - spent))
        for work in works
        for spent, counts in work.counts.items()
    )
