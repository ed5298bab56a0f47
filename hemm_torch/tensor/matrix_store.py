"""A store of matrices in coefficient formats: an input or a result of a model of large products."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from hemm_torch.backends.coefficients.secret import Secret
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core import Floats, HemmError
from hemm_torch.ir.cipher import Layout
from hemm_torch.layouts.coefficients import CoefficientLayout, Stack
from hemm_torch.tensor.ciphertext_store import CiphertextStore, Evidence
from hemm_torch.tensor.store import Rows
from hemm_torch.tensor.view import View


@dataclass(eq=False, repr=False)
class MatrixStore(CiphertextStore):
    """Each of its ciphertexts is a whole matrix. Views are free, and no operation applies."""

    layouts: tuple[Stack, ...] = ()
    """An input that is read in several ways has one for each."""

    def decrypted(self, secret: Secret) -> Floats:
        """Returns its rows in units, with nan for the features that the model does not read."""
        rows, items = None, iter(self.ciphertexts.items)
        for window, form in self.layouts:
            count, height, width = window.shape(self.rows.number)
            matrices = [form.decrypt(secret, x, (height, width)) for x in islice(items, count)]
            rows = window.put(np.stack(matrices) if len(matrices) > 1 else matrices[0][None], rows)
        assert rows is not None
        return rows if self.sizes is None else rows * self.sizes

    def _require_usable(self, operands: Sequence[CiphertextStore], depth: int = 0) -> None:
        raise HemmError(
            "This tensor is in a format of the blas algorithms, which serves its model's product alone. Put the "
            "operation in the model, or apply it after decrypting."
        )


def rows_view(
    evaluator: Evaluator,
    x: Ciphertexts,
    layout: Layout,
    rows: int,
    unit: float,
    bound: float,
    sizes: Any = None,
    evidence: tuple[Evidence, ...] = (),
) -> View:
    """Returns the `(rows, features)` tensor that lies in `x` in this layout, with real values of up to `bound`.

    `sizes` are what each feature was divided by, if any.
    """
    sizes, bound = None if sizes is None else np.array(sizes), bound / abs(unit)
    if isinstance(layout, CoefficientLayout):
        matrices = MatrixStore(
            evaluator, x, Rows(rows, 1), layout.features, unit, bound, sizes=sizes, layouts=layout.stacks
        )
        return View(matrices, torch.arange(rows * layout.features).reshape(rows, -1))
    sizes = sizes if sizes is None or layout.sources is None else sizes[layout.sources]
    store = CiphertextStore(
        evaluator,
        x,
        Rows(rows, layout.lanes),
        layout.size,
        unit,
        bound,
        sizes=sizes,
        junk=layout.junk,
        evidence=evidence,
    )
    return View(store, torch.arange(rows)[:, None] * layout.size + torch.from_numpy(layout.places))
