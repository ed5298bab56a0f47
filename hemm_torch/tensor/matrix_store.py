"""A store of matrices in coefficient formats: an input or the result of a model that is one large product."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format
from hemm_torch.backends.coefficients.secret import Secret
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Floats
from hemm_torch.layouts.window import Window
from hemm_torch.tensor.ciphertext_store import CiphertextStore


class Layout(NamedTuple):
    window: Window
    format: Format


@dataclass(eq=False, repr=False)
class MatrixStore(CiphertextStore):
    """Each of its ciphertexts is a whole matrix. Views are free, and no operation applies."""

    layouts: tuple[Layout, ...] = ()
    """An input that is both factors has two."""

    def stacks(self) -> Iterator[list[Ciphertext]]:
        """One for each layout."""
        items = iter(self.ciphertexts.items)
        return (list(islice(items, window.shape(self.rows.number)[0])) for window, _ in self.layouts)

    def decrypted(self, secret: Secret) -> Floats:
        """Its rows in units, with nan for the features that the model does not read."""
        rows = None
        for (window, form), stack in zip(self.layouts, self.stacks(), strict=True):
            matrices = [form.decrypt(secret, x, window.shape(self.rows.number)[1:]) for x in stack]
            rows = window.put(np.stack(matrices) if len(matrices) > 1 else matrices[0][None], rows)
        assert rows is not None
        return rows

    def _require_usable(self, operands: Sequence[CiphertextStore], depth: int = 0) -> None:
        raise HemmError(
            "This tensor is in a format of the blas algorithms, which serves its model's product alone. Put the "
            "operation in the model, or apply it after decrypting."
        )
