"""Refuses keys and batches that the client's machine could not hold."""

from hemm_torch.backends.cache import plaintext_bytes
from hemm_torch.backends.protocol import Backend, KeyRequest
from hemm_torch.core import HemmError, Parameters, machine_bytes, size
from hemm_torch.layouts.tiling import Tiling

# Less than this fits any machine.
_SURELY_FITS = 2**28


def key_memory(backend: Backend, request: KeyRequest) -> int:
    """Returns the bytes of these keys in memory, where a residue takes a word and no part is left as a seed."""
    parameters = backend.parameters
    sizes = (request.relinearization, *request.rotations.values())
    limbs = sum(len(parameters.digits(count)) * len(parameters.key_primes(count)) for count in sizes)
    limbs += sum(2 * (1 + rank) for rank in request.module_ranks)
    return max(2 * plaintext_bytes(parameters, limbs), backend.key_size(request))


def require_room_for_keys(backend: Backend, request: KeyRequest) -> None:
    if request.rotations and (needed := key_memory(backend, request)) > (memory := machine_bytes()):
        raise HemmError(
            f"The keys of this spec need about {size(needed)} of memory, but this machine has {size(int(memory))}. "
            "Make them on a larger one."
        )


def require_room_for_rows(parameters: Parameters, tiling: Tiling, level: int, rows: int) -> None:
    # A ciphertext has two parts, and its slots are in memory while it is encrypted.
    block = tiling.tiles * plaintext_bytes(parameters, 2 * parameters.limbs(level) + 1)
    if (needed := tiling.blocks(rows) * block) > _SURELY_FITS and needed > (memory := machine_bytes()):
        raise HemmError(
            f"{rows:,} rows take about {size(needed)} once encrypted, but this machine has {size(int(memory))}. "
            f"Encrypt at most {int(memory / 2 // block) * tiling.lanes:,} rows at a time."
        )
