"""The public half of a client, and the encryption that both halves share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format
from hemm_torch.backends.coefficients.keys import KeySpec, Kind
from hemm_torch.backends.coefficients.secret import encrypt_publicly
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.compiler.admission import keys_serve
from hemm_torch.compiler.arrangement import common_batch
from hemm_torch.compiler.ranges import Interval
from hemm_torch.compiler.signature import Key, as_tensor, describe
from hemm_torch.compiler.spec import Origin, ProductSpec, Spec
from hemm_torch.core.errors import HemmError
from hemm_torch.core.observation import observed
from hemm_torch.core.sparse import Floats
from hemm_torch.formats.codec import AS_IT_IS, Codec, fields
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader, Writer
from hemm_torch.formats.keys import read_keys, write_keys
from hemm_torch.formats.specs import SPEC
from hemm_torch.layouts.tiling import Tiling
from hemm_torch.tensor.ciphertext_store import CiphertextStore, fresh_rows
from hemm_torch.tensor.encrypted import EncryptedTensor
from hemm_torch.tensor.matrix_store import MatrixStore
from hemm_torch.tensor.store import Rows
from hemm_torch.tensor.view import View

# A value at the bound must decrypt in spite of its noise.
_NOISE_ROOM = 1.01


@dataclass(frozen=True, eq=False, repr=False)
class PublicKeys:
    """All that a server needs of a client. Anyone who has them can encrypt, and no one can decrypt."""

    spec: Spec
    evaluator: Evaluator

    @property
    def nbytes(self) -> int:
        """The size of the serialized keys."""
        return sum(map(len, self.evaluator.backend.write_keys(self.evaluator.keys)))

    @observed("encrypt")
    def encrypt(self, *args: Any, **kwargs: Any) -> Any:
        """Like `Client.encrypt`, with the public key. The ciphertexts are twice as large."""
        return Encryptor(self, self.evaluator.encrypt, self._encrypt_matrix)(*args, **kwargs)

    def _encrypt_matrix(self, form: Format, matrix: Floats) -> Ciphertext:
        if (zero := self.evaluator.keys.get(KeySpec(Kind.PUBLIC, form.basis))) is None:
            raise HemmError(
                "This model's product takes a format that only the client can make. Use client.encrypt, or convert "
                "with rlwe_only=True."
            )
        return encrypt_publicly(zero, form.encode(matrix))

    def __repr__(self) -> str:
        return f"PublicKeys(id={self.evaluator.key_id[:8]}, backend={self.evaluator.backend.name!r})"


@dataclass(frozen=True)
class Encryptor:
    """Checks tensors against the spec and lays them out, for either kind of encryption."""

    keys: PublicKeys
    encrypt_slots: Callable[[Floats, int], Ciphertexts]
    encrypt_matrix: Callable[[Format, Floats], Ciphertext]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        spec = self.keys.spec
        if spec.signature is not None:
            values = spec.signature.bind(args, kwargs, spec.signature.encrypted)
            tensors = {key: as_tensor(values[key], describe(key)) for key in spec.inputs}
            common_batch({key: wanted.arrangement for key, wanted in spec.inputs.items()}, tensors)
            return spec.signature.pack(values | {key: self._for_model(key, tensor) for key, tensor in tensors.items()})
        if kwargs or not args or spec.bound is None:
            raise HemmError("encrypt takes one or more tensors, by position.")
        encrypted = tuple(self._general(describe(position), value, spec.bound) for position, value in enumerate(args))
        return encrypted if len(encrypted) > 1 else encrypted[0]

    def _general(self, what: str, value: Any, bound: float) -> EncryptedTensor:
        tensor = as_tensor(value, what)
        rows = tensor.double().reshape(len(tensor) if tensor.ndim > 1 else 1, -1).numpy()
        Interval(-bound, bound).require(what, rows, "Make a client with a larger bound.")
        parameters = self.keys.spec.parameters
        tiling = Tiling(parameters.slots, fresh_rows(len(rows), parameters.slots).lanes, rows.shape[1])
        store = replace(self._store(rows, tiling, parameters.depth, 1.0, bound), general=True)
        return EncryptedTensor(View(store, torch.arange(tensor.numel()).reshape(tensor.shape)), _real_dtype(tensor))

    def _for_model(self, key: Key, tensor: torch.Tensor) -> EncryptedTensor:
        spec = self.keys.spec
        wanted = spec.inputs[key]
        rows = spec.rows(key, tensor)
        if isinstance(spec, ProductSpec):
            return self._for_product(spec, key, rows, _real_dtype(tensor))
        position = spec.packing_for(len(rows))
        tiling, level = spec.packings[position].tilings[key], spec.packings[position].level
        store = self._store(rows, tiling, level, wanted.unit, wanted.allowed.magnitude)
        if wanted.sizes:
            store.sizes = np.array(wanted.sizes)[slice(None) if tiling.sources is None else tiling.sources]
        view = View(store, wanted.arrangement.index(len(rows), tiling.places, tiling.size))
        dtype = _real_dtype(tensor) if spec.parameters.scheme == "ckks" else tensor.dtype
        return EncryptedTensor(view, dtype, Origin(spec.fingerprint, key, position))

    def _for_product(self, spec: ProductSpec, key: Key, rows: Floats, dtype: torch.dtype) -> EncryptedTensor:
        wanted, layouts, (count, features) = spec.inputs[key], spec.layouts[key], rows.shape
        items = [self.encrypt_matrix(form, matrix) for window, form in layouts for matrix in window.take(rows)]
        # An input's scale suits the product, and may leave single elements very noisy.
        store = MatrixStore(
            self.keys.evaluator, Ciphertexts(items, 1), Rows(count, 1), features, 1.0, np.inf, layouts=layouts
        )
        index = wanted.arrangement.from_rows(torch.arange(rows.size).reshape(rows.shape))
        return EncryptedTensor(View(store, index), dtype, Origin(spec.fingerprint, key, 0))

    def _store(self, values: Floats, tiling: Tiling, level: int, unit: float, bound: float) -> CiphertextStore:
        ciphertexts, rows = self.encrypt_slots(tiling.pack(values / unit), level), Rows(len(values), tiling.lanes)
        return CiphertextStore(self.keys.evaluator, ciphertexts, rows, tiling.size, unit, bound / unit * _NOISE_ROOM)


def _write_keys(keys: PublicKeys, writer: Writer) -> Any:
    return {"spec": SPEC.write(keys.spec, writer), "keys": write_keys(keys.evaluator, writer)}


def _read_keys(data: Any, reader: Reader) -> PublicKeys:
    spec, keys = fields(spec=SPEC, keys=AS_IT_IS).read(data, reader).values()
    evaluator = read_keys(keys, reader, spec.parameters)
    require(keys_serve(evaluator, spec), "its keys are not those that its spec asks for")
    return PublicKeys(spec, evaluator)


PUBLIC_KEYS = Codec(_write_keys, _read_keys)


def _real_dtype(tensor: torch.Tensor) -> torch.dtype:
    return tensor.dtype if tensor.is_floating_point() else torch.get_default_dtype()
