"""Writes and reads public keys: a short description, and the list of parts that the backend serializes."""

from collections.abc import Iterator
from typing import Any

from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.backends.registry import open_backend
from hemm_torch.backends.simulate import Simulator
from hemm_torch.core import Parameters
from hemm_torch.formats.codec import fields
from hemm_torch.formats.container import FileError, require
from hemm_torch.formats.document import Reader, Writer
from hemm_torch.formats.v1.parameters import KEY_REQUEST
from hemm_torch.formats.v1.specs import BACKEND, hexadecimal, least_key_bytes

KEY_ID = hexadecimal(32)
# A client may override the spec's backend, and the layers of a hybrid share keys that cover all their requests.
_KEYS = fields(id=KEY_ID, backend=BACKEND, request=KEY_REQUEST)


def write_keys(evaluator: Evaluator, writer: Writer) -> Any:
    def parts() -> Iterator[bytes]:
        yield from evaluator.backend.write_keys(evaluator.keys)

    writer.lists.append(parts())
    return _KEYS.write(
        {"id": evaluator.key_id, "backend": evaluator.backend.name, "request": evaluator.request}, writer
    )


def read_keys(data: Any, reader: Reader, parameters: Parameters) -> Evaluator:
    key_id, name, request = _KEYS.read(data, reader).values()
    request.validate(parameters)
    # Opening a large ring takes memory, which a small file must not be able to claim.
    if name != Simulator.name and reader.frames.remaining < least_key_bytes(parameters, request):
        raise FileError(f"{reader.frames.name} is truncated: it is too short for its keys. Copy or send it again.")
    backend, parts = open_backend(name, parameters), reader.frames.items()
    keys = backend.read_keys(parts, request)
    require(next(parts, None) is None, "its keys have too many parts")
    return Evaluator(backend, keys, request, key_id)
