"""The client: the only object that holds a secret key."""

from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.registry import backend_type, client_backend, open_backend
from hemm_torch.backends.rotations import power_of_two_steps
from hemm_torch.backends.simulate import Simulator
from hemm_torch.client.public_keys import PUBLIC_KEYS, Encryptor, PublicKeys
from hemm_torch.compiler.options import require_number
from hemm_torch.compiler.parameters.moduli import general_parameters
from hemm_torch.core import Floats, HemmError, Interval, observed
from hemm_torch.core.parameters import check_security_level
from hemm_torch.formats.container import require
from hemm_torch.formats.disk import FilePath, created, opened
from hemm_torch.formats.document import Writer
from hemm_torch.model.memory import require_room_for_keys
from hemm_torch.model.spec import Spec
from hemm_torch.tensor import EncryptedTensor, decrypted_as
from hemm_torch.tensor.matrix_store import MatrixStore

_BOUNDS = Interval(1e-7, 1e12)


class Client:
    """Makes keys, encrypts and decrypts.

    Args:
        spec: `model.spec`. Without one, `depth` and `bound` ask for general keys.
        depth: How many products in a row general keys allow.
        bound: The largest magnitude of any input or result under general keys.
        security: The least security in bits that the client accepts.
        backend: Overrides the spec's backend. "tenseal" on a native spec leaves the server on the native kernels.
        insecure: Accepts a simulated spec, or one below `security`. For tests only.
    """

    @observed("keygen")
    def __init__(
        self,
        spec: Spec | None = None,
        *,
        depth: int | None = None,
        bound: float | None = None,
        security: int | None = 128,
        backend: str | None = None,
        insecure: bool = False,
    ) -> None:
        check_security_level(security)
        if spec is None and depth is not None and bound is not None:
            spec = _general_spec(depth, bound, security, backend or "auto")
        elif not isinstance(spec, Spec) or depth is not None or bound is not None:
            raise HemmError("Client takes either model.spec, or both depth= and bound= for general keys.")
        name = client_backend(backend, spec.backend, spec.parameters.scheme)
        if not insecure:
            _require_secure(spec, name, security or 128)
        ring = open_backend(name, spec.parameters)
        spec.keys.validate(spec.parameters)
        require_room_for_keys(ring, spec.keys)
        self._secret, keys = ring.generate_keys(spec.keys)
        self.public_keys = PublicKeys(spec, Evaluator(ring, keys, spec.keys))

    @property
    def spec(self) -> Spec:
        return self.public_keys.spec

    @observed("encrypt")
    def encrypt(self, *args: Any, **kwargs: Any) -> Any:
        """Encrypts the inputs of a call, in the structure of the example. Plain inputs pass through."""
        return Encryptor(self.public_keys, self._encrypt_slots, self._encrypt_matrix)(*args, **kwargs)

    @observed("decrypt")
    def decrypt(self, encrypted: Any) -> Any:
        """Decrypts a tensor, or each one in a tuple, list or dict. The result must not go back to the server."""
        if not any(isinstance(leaf, EncryptedTensor) for leaf in tree_leaves(encrypted)):
            raise HemmError(
                f"decrypt takes an EncryptedTensor, or a structure of them, not a {type(encrypted).__name__}."
            )
        return tree_map_only(EncryptedTensor, self._decrypt_tensor, encrypted)

    def save_secret(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Writes the secret key, with the public ones, to a file that only its owner can read. It has no password."""
        document = PUBLIC_KEYS.write(self.public_keys, writer := Writer("secret"))
        writer.lists.append([self.public_keys.evaluator.backend.write_secret(self._secret)])
        with created(path, secret=True, overwrite=overwrite) as stream:
            writer.write(stream, document)

    @classmethod
    def load_secret(cls, path: FilePath) -> "Client":
        """Returns the client that `save_secret` wrote. Its tensors, and the public keys on a server, stay good."""
        client = object.__new__(cls)
        with opened(path, ["secret"]) as reader:
            client.public_keys = PUBLIC_KEYS.read(reader.document, reader)
            items = list(reader.frames.items())
            require(len(items) == 1, "it has not one secret")
            client._secret = client.public_keys.evaluator.backend.read_secret(items[0])
        return client

    def _with_spec(self, spec: Spec) -> "Client":
        """Returns a client with these same keys for another model, whose needs they cover."""
        other = object.__new__(Client)
        vars(other).update(vars(self), public_keys=replace(self.public_keys, spec=spec))
        return other

    def _encrypt_slots(self, slots: Floats, level: int) -> Ciphertexts:
        backend = self.public_keys.evaluator.backend
        return Ciphertexts(
            backend.encrypt(self._secret, slots, backend.parameters.scales[level], backend.parameters.limbs(level)),
            level,
        )

    def _encrypt_matrix(self, form: Format, matrix: Floats) -> Ciphertext:
        return form.encrypt(self._secret, matrix)

    def _decrypt_tensor(self, tensor: EncryptedTensor) -> torch.Tensor:
        evaluator, store = self.public_keys.evaluator, tensor.store
        evaluator.require_same_keys(store.evaluator)
        if isinstance(store, MatrixStore):
            return decrypted_as(_shown(store, store.decrypted(self._secret), tensor.contents.index), tensor.dtype)
        slots = evaluator.backend.decrypt(
            self._secret, store.ciphertexts.items, evaluator.parameters.scales[store.ciphertexts.level]
        )
        rows, index = store.tiling.unpack(slots, store.rows.number), tensor.contents.index.numpy()
        # A model's bound covers every slot, which makes an overflow far likelier to show.
        checked = rows.ravel()[index] if store.general or store.junk else slots
        # The message leaves the value out: an error may be logged, and a decrypted value can leak the key.
        if not np.abs(checked).max() <= store.bound:
            raise HemmError(
                f"The result lies outside the planned bound of ±{store.bound * store.unit:.4g}, so a value has "
                "overflowed the modulus or left the range of a polynomial. Use a larger bound, or calibrate on "
                "inputs like these."
            )
        values = rows * (store.unit if store.sizes is None else store.unit * store.sizes)
        return decrypted_as(torch.from_numpy(np.asarray(values.ravel()[index])), tensor.dtype)

    def __reduce__(self) -> NoReturn:
        raise HemmError(
            "A Client holds the secret key and cannot be pickled or copied. Pass client.public_keys instead."
        )


def _shown(store: MatrixStore, rows: Floats, index: torch.Tensor) -> torch.Tensor:
    values = torch.from_numpy(rows).take(index)
    if values.isnan().any():
        raise HemmError("Only the elements that the model reads were encrypted. Decrypt a view of those.")
    if values.abs().max() > store.bound:
        raise HemmError(
            f"The result lies outside the proved bound of ±{abs(store.bound * store.unit):.4g}, so its ciphertexts "
            "are damaged. Run the model again."
        )
    return values * store.unit


def _require_secure(spec: Spec, backend: str, security: int) -> None:
    parameters = spec.parameters
    if Simulator.name in (spec.backend, backend):
        raise HemmError("The simulate backend does not encrypt. Use a real backend, or pass insecure=True in a test.")
    if (parameters.security or 0) < security:
        raise HemmError(
            f"{parameters.description} is below {security}-bit security. Convert with security={security}, or pass "
            "insecure=True in a test."
        )


def _general_spec(depth: int, bound: float, security: int | None, backend: str) -> Spec:
    require_number("depth", depth, 0, whole=True)
    require_number("bound", bound, 0, exclusive=True)
    if not _BOUNDS.low <= bound <= _BOUNDS.high:
        raise HemmError(f"bound={bound:g} is outside {_BOUNDS}. Scale the data, or use hemm.convert.")
    kind = backend_type(backend)
    parameters = general_parameters(kind, security, depth, bound)
    if parameters is None:
        raise HemmError(
            f"No ring of the {kind.name} backend holds depth={depth} at {security}-bit security. Ask for less depth."
        )
    limbs = len(parameters.chain)
    keys = (
        KeyRequest(dict.fromkeys(sorted(power_of_two_steps(parameters.slots)), limbs), limbs) if depth else KeyRequest()
    )
    return Spec(kind.name, parameters, keys, bound)
