"""`EncryptedTensor`, the encrypted tensor that users hold."""

from typing import Any, cast

import torch
from torch.utils._pytree import tree_leaves

from hemm_torch.tensor.ciphertext_store import CiphertextStore
from hemm_torch.tensor.operand import Operand
from hemm_torch.tensor.view import View


def decrypted_as(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (values if dtype.is_floating_point else values.round()).to(dtype).contiguous()


class EncryptedTensor(Operand):
    """An encrypted tensor of any shape, which torch functions and operators accept. It refers to public keys only."""

    def __init__(self, view: View, dtype: torch.dtype, origin: object = None) -> None:
        super().__init__(view, dtype)
        self.origin = origin
        """The model input that the client encrypted this tensor as, or `None` once the tensor has changed."""

    def overwrite(self, result: Operand) -> Operand:
        self.origin = None
        return super().overwrite(result)

    def __copy__(self) -> Any:
        return EncryptedTensor(self.contents, self.dtype, self.origin)

    @property
    def store(self) -> CiphertextStore:
        return cast(CiphertextStore, self.contents.store)

    @property
    def levels_left(self) -> int:
        """The number of successive multiplications that this tensor can still go through."""
        return self.store.ciphertexts.level

    @property
    def ciphertext_count(self) -> int:
        return len(self.store.ciphertexts.items)

    def ciphertext_bytes(self, position: int) -> bytes:
        """Returns the ciphertext at `position` in serialized form, which is what a server sees."""
        return self.store.evaluator.backend.write_ciphertexts([self.store.ciphertexts.items[position]])[0]

    @property
    def nbytes(self) -> int:
        """The size of the serialized ciphertexts, without the keys."""
        return sum(len(self.ciphertext_bytes(position)) for position in range(self.ciphertext_count))

    def __repr__(self) -> str:
        return (
            f"EncryptedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, levels_left={self.levels_left}, "
            f"backend={self.store.evaluator.backend.name!r})"
        )


def encrypted_in(structure: Any) -> list[EncryptedTensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, EncryptedTensor)]
