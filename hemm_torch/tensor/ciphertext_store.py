"""A store of real ciphertexts, on which each operation runs at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hemm_torch.approx.activation import Activation
from hemm_torch.approx.series import Series
from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator, is_whole
from hemm_torch.core import Floats, HemmError, Indices
from hemm_torch.ir.cipher import Context
from hemm_torch.ir.evidence import CheckedLayer
from hemm_torch.ir.weights import Weights
from hemm_torch.kernels.cost import CostModel
from hemm_torch.kernels.matmul.choice import layer_call
from hemm_torch.kernels.matmul.task import Layer
from hemm_torch.kernels.polynomial import ScaledSeries
from hemm_torch.kernels.transform import LinearTransform
from hemm_torch.layouts.conversion import across_rows
from hemm_torch.layouts.tiling import Tiling, power_of_two_above
from hemm_torch.tensor.eager import EagerFactor, multiply_now, run_call
from hemm_torch.tensor.store import Matrices, Rows, Store, forced_algorithm
from hemm_torch.tensor.view import to_floats


def fresh_rows(number: int, slots: int) -> Rows:
    return Rows(number, min(power_of_two_above(number), slots))


class Evidence(NamedTuple):
    """The evidence of range of one call. Its store has one ciphertext for each block, and the limit as its bound."""

    store: CiphertextStore
    layers: tuple[CheckedLayer, ...]
    by_row: bool = True
    """Whether the values still lie in the rows of that call. If not, one row out of range spoils them all."""


@dataclass(eq=False, repr=False)
class CiphertextStore(Store):
    evaluator: Evaluator
    ciphertexts: Ciphertexts
    rows: Rows
    features: int
    unit: float
    """Slots hold the values divided by this."""
    bound: float
    """A decrypted value past this, in units, shows an overflow."""
    general: bool = False
    """Under general keys the bound holds for every result. A model's tensors carry theirs through each operation."""
    sizes: Floats | None = None
    """A further divisor for each feature, which only the model that asked for it undoes."""
    junk: bool = False
    """Whether the features that no view shows are the leftovers of a product, which no bound covers."""
    block: tuple[int, int] | None = None
    """The block sizes of the product that gave this layout."""
    evidence: tuple[Evidence, ...] = ()
    """That of each model call which these values come from."""

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.evaluator.parameters.slots, self.rows.lanes, self.features)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "ciphertexts": self.evaluator.write(self.ciphertexts)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.ciphertexts = self.evaluator.read(self.ciphertexts)

    def fresh_rows(self, number: int) -> Rows:
        return fresh_rows(number, self.tiling.slots)

    def transform(self, weights: Weights, groups: Indices, shape: Sequence[int]) -> Store:
        self._require_usable([self], depth=1)
        target = self.tiling.with_features(len(groups) * weights.shape[0])
        cost = CostModel(self.evaluator.backend, self.ciphertexts.level)
        call = layer_call(Layer(weights, groups, self.tiling, target), cost, forced_algorithm.get())
        operand = EagerFactor(self.ciphertexts, self.tiling, groups[None])
        result = run_call(self.evaluator, call, [operand], weights, self.rows.number)
        return self._result(result, self.bound * _gain(weights), features=target.features, junk=False, block=None)

    def transform_across_rows(self, weights: Weights, groups: Indices, rows: Rows) -> Store:
        self._require_usable([self], depth=1)
        if forced_algorithm.get() not in (None, "diagonal"):
            raise HemmError(f"These keys allow only 'diagonal' here. For {forced_algorithm.get()!r}, use hemm.convert.")
        whole = weights.matrix.over_groups(groups, self.rows.number * self.features)
        target = Tiling(self.tiling.slots, rows.lanes, whole.shape[0] // rows.number)
        placed = across_rows(whole, self.tiling, target)
        result = LinearTransform.plan(*placed).run(Context(self.evaluator), self.ciphertexts, lambda: placed[0])
        bound, evidence = self.bound * _gain(weights), _evidence_of([self], by_row=False)
        return self._result(
            result, bound, features=target.features, rows=rows, junk=False, block=None, evidence=evidence
        )

    def weighted_sum(self, terms: Sequence[tuple[CiphertextStore, float]], bias: Floats) -> Store:
        self._require_usable([store for store, _ in terms])
        scaled = [(store, factor * store.unit / self.unit) for store, factor in terms]
        level = min(self.evaluator.level_after(x.ciphertexts.level, not is_whole(factor)) for x, factor in scaled)
        total = self.evaluator.weighted_sum([(x.ciphertexts, factor) for x, factor in scaled], level)
        bound = sum(x.bound * abs(factor) for x, factor in scaled) + float(abs(bias).max()) / self.unit
        total = self.tiling.add_constant(self.evaluator, total, bias / self.unit, Constants())
        stores = [store for store, _ in terms]
        return self._result(total, bound, junk=any(store.junk for store in stores), evidence=_evidence_of(stores))

    def sum_of_products(self, pairs: Sequence[tuple[CiphertextStore, CiphertextStore]]) -> Store:
        self._require_usable(stores := [store for pair in pairs for store in pair])
        total = self.evaluator.multiply([(x.ciphertexts, y.ciphertexts) for x, y in pairs])
        # All pairs are parts of the same two tensors, and so have the same units.
        bound, junk = sum(x.bound * y.bound for x, y in pairs), any(x.junk or y.junk for x, y in pairs)
        unit = pairs[0][0].unit * pairs[0][1].unit
        return self._result(total, bound, unit=unit, junk=junk, evidence=_evidence_of(stores))

    def matmul(self, left: Matrices, right: Matrices) -> tuple[Store, Indices]:
        factors, bound, unit = [], float(left.elements.shape[-1]), 1.0
        for source, index in (left, right):
            if isinstance(source, Store):
                assert isinstance(source, CiphertextStore)
                self._require_usable([source])
                factors.append(source._as_factor(index))
                bound, unit = bound * source.bound, unit * source.unit
            else:
                values = to_floats(source)
                factors.append(EagerFactor(values[None], Tiling(self.tiling.slots, 1, len(values)), index))
                bound *= float(np.abs(values).max())
        product, tiling, block = multiply_now(self.evaluator, factors, forced_algorithm.get())
        changes = {"rows": Rows(1, 1), "features": tiling.size, "unit": unit, "junk": tiling.junk, "block": block}
        stores = [source for source, _ in (left, right) if isinstance(source, CiphertextStore)]
        changes["evidence"] = _evidence_of(stores, by_row=False)
        return self._result(product, bound, **changes), tiling.places.reshape(*left.elements.shape[:2], -1)

    def _as_factor(self, index: Indices) -> EagerFactor:
        tiling = self.tiling
        positions = tiling.flat_position(*np.divmod(index, self.features))
        block = self.block or (tiling.lanes, tiling.lanes)
        return EagerFactor(self.ciphertexts, tiling.flat(self.rows.number), positions, block)

    def activate(self, activation: Activation) -> Store:
        self._require_usable([self])
        if (series := activation.series) is None:
            raise HemmError(
                f"{activation.name} runs as a polynomial, which needs the range of its input. Let hemm.convert "
                "calibrate it; or, if hemm.nn has a layer for it, give that input_range=(low, high)."
            )
        if isinstance(series, Series):
            return self._through(series, self.unit)
        step = self
        for stage in series.stages:
            step = step._through(stage, 1.0)
        return self.sum_of_products([(self, step)])

    def _through(self, series: Series, unit: float) -> CiphertextStore:
        result = ScaledSeries(series, self.unit, unit).run(self.evaluator, self.ciphertexts, self.tiling, Constants())
        return self._result(result, float(abs(series.coefficients).sum()) / unit, unit=unit)

    def _require_usable(self, operands: Sequence[CiphertextStore], depth: int = 0) -> None:
        if self.evaluator.parameters.scheme != "ckks":
            raise HemmError(
                "The plaintext modulus of an exact tensor holds just its model's results, so another operation could "
                "wrap around. Put the operation in the model, or apply it after decrypting."
            )
        for operand in operands:
            self.evaluator.require_same_keys(operand.evaluator)
            self.evaluator.level_after(operand.ciphertexts.level, depth)
            if operand.sizes is not None:
                raise HemmError(
                    "This input was scaled feature by feature for its model. Put the operation in the model."
                )

    def _result(self, ciphertexts: Ciphertexts, bound: float, **changes: Any) -> CiphertextStore:
        if self.general:
            return replace(self, ciphertexts=ciphertexts, **changes)
        if ciphertexts.level == 0 and bound > self.evaluator.parameters.capacity:
            raise HemmError(
                "This result could overflow the modulus, which was chosen for the model alone. Put the operation in "
                "the model, or apply it after decrypting."
            )
        return replace(self, ciphertexts=ciphertexts, bound=max(bound, 1.0), **changes)


def _evidence_of(stores: Sequence[CiphertextStore], *, by_row: bool = True) -> tuple[Evidence, ...]:
    return tuple(dict.fromkeys(x._replace(by_row=by_row and x.by_row) for store in stores for x in store.evidence))


def _gain(weights: Weights) -> float:
    """Returns the most that a map can multiply the largest magnitude of a vector by."""
    return float(weights.magnitudes().apply(np.ones((1, weights.shape[1]))).max())
