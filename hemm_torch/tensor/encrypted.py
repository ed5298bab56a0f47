"""`EncryptedTensor`, the encrypted tensor that users hold."""

from typing import Any, cast

import torch
from torch.utils._pytree import tree_leaves

from hemm_torch.core import OutOfRange
from hemm_torch.tensor.ciphertext_store import CiphertextStore
from hemm_torch.tensor.operand import Operand
from hemm_torch.tensor.view import View


def decrypted_as(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (values if dtype.is_floating_point else values.round()).to(dtype).contiguous()


def with_nan(values: torch.Tensor, flagged: torch.Tensor, error: OutOfRange) -> torch.Tensor:
    """Returns `values` with nan where they are `flagged`. Whole numbers have no nan, so for those it raises."""
    if not values.is_floating_point():
        raise OutOfRange(f"{error.cause} A result of {values.dtype} cannot hold nan.", error.rows, error.layer)
    return values.masked_fill(flagged, torch.nan)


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
        """The number of its ciphertexts, of which the last hold any evidence of range."""
        return len(self._items)

    def ciphertext_bytes(self, position: int) -> bytes:
        """Returns the ciphertext at `position` in serialized form, which is what a server sees."""
        return self.store.evaluator.backend.write_ciphertexts([self._items[position]])[0]

    @property
    def nbytes(self) -> int:
        """The size of the serialized ciphertexts, without the keys."""
        return sum(len(self.store.evaluator.backend.write_ciphertexts([item])[0]) for item in self._items)

    @property
    def _items(self) -> list[Any]:
        stores = self.store, *(evidence.store for evidence in self.store.evidence)
        return [item for store in stores for item in store.ciphertexts.items]

    def __repr__(self) -> str:
        return (
            f"EncryptedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, levels_left={self.levels_left}, "
            f"backend={self.store.evaluator.backend.name!r})"
        )


def encrypted_in(structure: Any) -> list[EncryptedTensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, EncryptedTensor)]
