"""The client: the only object that holds a secret key."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from torch.utils._pytree import tree_leaves, tree_map_only

from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.registry import backend_type, client_backend, open_backend
from hemm_torch.backends.rotations import power_of_two_steps
from hemm_torch.client.decryption import Decrypted, Decryptor
from hemm_torch.client.public_keys import PUBLIC_KEYS, Encryptor, PublicKeys, require_secure
from hemm_torch.compiler.options import require_number
from hemm_torch.compiler.parameters.moduli import general_parameters
from hemm_torch.core import Floats, HemmError, Interval, OutOfRange, observed, require_choice
from hemm_torch.core.parameters import check_security_level
from hemm_torch.formats.container import require
from hemm_torch.formats.disk import FilePath, created, opened
from hemm_torch.formats.document import Writer
from hemm_torch.model.memory import require_room_for_keys
from hemm_torch.model.signature import Key
from hemm_torch.model.spec import Spec
from hemm_torch.tensor import EncryptedTensor, encrypted_in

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
            require_secure(spec, name, security or 128)
        ring = open_backend(name, spec.parameters)
        spec.keys.validate(spec.parameters)
        if spec.parameters.slots in spec.keys.rotations and not (
            ring.traits.encodes_periods or ring.traits.bootstrapping
        ):
            raise HemmError(f"This plan uses complex slots, which {name} lacks. Convert with backend={name!r}.")
        require_room_for_keys(ring, spec.keys)
        self._secret, keys = ring.generate_keys(spec.keys)
        self.public_keys = PublicKeys(spec, Evaluator(ring, keys, spec.keys), accepted=True)

    @property
    def spec(self) -> Spec:
        return self.public_keys.spec

    @observed("encrypt")
    def encrypt(self, *args: Any, out_of_range: str = "raise", **kwargs: Any) -> Any:
        """Encrypts the inputs of a call, in the structure of the example. Plain inputs pass through.

        A value outside the allowed range raises `OutOfRange`. With `out_of_range="clip"` it is clamped, with a warning.
        """
        return Encryptor(self.public_keys, self._encrypt_slots, self._encrypt_matrix, out_of_range)(*args, **kwargs)

    @observed("decrypt")
    def decrypt(self, encrypted: Any, *, out_of_range: str = "raise") -> Any:
        """Decrypts a tensor, or each one in a tuple, list or dict. The result must not go back to the server.

        Rows that have left a range raise `OutOfRange`. With `out_of_range="nan"` they are nan, and the others are good.
        """
        require_choice("out_of_range", out_of_range, ("raise", "nan"))
        results = self._decrypted(encrypted)
        errors = [leaf.error for leaf in tree_leaves(results) if isinstance(leaf, Decrypted) and leaf.error]
        if errors and out_of_range == "raise":
            raise OutOfRange.merged(errors)
        return tree_map_only(Decrypted, Decrypted.with_nan, results)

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
            client.public_keys = replace(PUBLIC_KEYS.read(reader.document, reader), accepted=True)
            items = list(reader.frames.items())
            require(len(items) == 1, "it has not one secret")
            client._secret = client.public_keys.evaluator.backend.read_secret(items[0])
        return client

    @observed("encrypt")
    def _encrypt_prepared(self, values: Mapping[Key, Any]) -> Any:
        return Encryptor(self.public_keys, self._encrypt_slots, self._encrypt_matrix, "raise").prepared(values)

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

    def _decrypted(self, encrypted: Any) -> Any:
        """Returns the same structure, with a `Decrypted` for each encrypted tensor."""
        if not (tensors := encrypted_in(encrypted)):
            raise HemmError(
                f"decrypt takes an EncryptedTensor, or a structure of them, not a {type(encrypted).__name__}."
            )
        for tensor in tensors:
            self.public_keys.evaluator.require_same_keys(tensor.store.evaluator)
        return tree_map_only(EncryptedTensor, Decryptor(self._secret, self.spec.rows_per_item), encrypted)

    def __reduce__(self) -> NoReturn:
        raise HemmError(
            "A Client holds the secret key and cannot be pickled or copied. Pass client.public_keys instead."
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
