"""Decrypts a tensor, and finds the rows of it that cannot be trusted."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hemm_torch.backends.protocol import Secret
from hemm_torch.core import RECALIBRATE, Floats, HemmError, Indices, OutOfRange
from hemm_torch.ir.evidence import SHARED_COPY, TOO_CLOSE, copy_numbers
from hemm_torch.tensor import EncryptedTensor, decrypted_as, with_nan
from hemm_torch.tensor.ciphertext_store import CiphertextStore, Evidence
from hemm_torch.tensor.matrix_store import MatrixStore

# Decoding in doubles loses the other slots beside a value that is this many times their bound.
_DROWNING = 2.0**36
# A copy's evidence shows its own layers once it exceeds the shared copy's by these shares of the limit and of that.
_SHARE_OF_LIMIT, _SHARE_OF_SHARED = 0.1, 0.02
_SPOILED = " An outlier has spoiled a whole ciphertext, so some of these rows may be good in a batch without it."


class Finding(NamedTuple):
    """Rows of a store that cannot be trusted."""

    error: OutOfRange
    spoiled: Indices
    """Those of its rows that share a ciphertext with an outlier, and so may not be out of range themselves."""


@dataclass(frozen=True, eq=False)
class Decrypted:
    """A tensor's values, with the items of the batch that are out of range."""

    values: torch.Tensor
    encrypted: EncryptedTensor
    rows_per_item: int
    error: OutOfRange | None = None
    spoiled: frozenset[int] = frozenset()
    """The flagged items that may be good in another batch."""

    @property
    def items(self) -> torch.Tensor:
        """The item of the batch that each element belongs to."""
        return self.encrypted.contents.index // (self.encrypted.store.features * self.rows_per_item)

    def with_nan(self) -> torch.Tensor:
        if self.error is None:
            return self.values
        return with_nan(self.values, torch.isin(self.items, torch.tensor(self.error.rows)), self.error)


class Decryptor:
    """Decrypts the tensors of one structure, and each of their stores only once."""

    def __init__(self, secret: Secret, rows_per_item: int) -> None:
        self._secret, self._rows_per_item = secret, rows_per_item
        self._slots = cache(self._decrypted_slots)

    def __call__(self, tensor: EncryptedTensor) -> Decrypted:
        store, index, per_item = tensor.store, tensor.contents.index.numpy(), self._rows_per_item
        if isinstance(store, MatrixStore):
            return Decrypted(decrypted_as(self._from_matrices(store, tensor), tensor.dtype), tensor, per_item)
        slots = self._slots(store)
        rows = store.tiling.unpack(slots, store.rows.number)
        findings = [x for own in store.evidence for x in _read_evidence(own, self._slots(own.store), store.rows.number)]
        findings += _past_the_bound(store, slots, rows, index)
        values = rows * (store.unit if store.sizes is None else store.unit * store.sizes)
        result = decrypted_as(torch.from_numpy(np.asarray(values.ravel()[index])), tensor.dtype)
        # A view may leave the flagged rows out.
        shown = set(np.unique(index // (store.features * per_item)).tolist()) if findings else set()
        errors = [x.error for x in findings if not shown.isdisjoint(row // per_item for row in x.error.rows)]
        if not errors:
            return Decrypted(result, tensor, per_item)
        error = OutOfRange.merged(errors, per_item)
        spoiled = shown.intersection(row // per_item for x in findings for row in x.spoiled.tolist())
        cause = " ".join(dict.fromkeys(x.cause for x in errors)) + _SPOILED * (len(spoiled) > 1)
        error = OutOfRange(cause, shown.intersection(error.rows), error.layer)
        return Decrypted(result, tensor, per_item, error, frozenset(spoiled))

    def _decrypted_slots(self, store: CiphertextStore) -> Floats:
        evaluator, x = store.evaluator, store.ciphertexts
        return evaluator.backend.decrypt(self._secret, x.items, evaluator.parameters.scales[x.level])

    def _from_matrices(self, store: MatrixStore, tensor: EncryptedTensor) -> torch.Tensor:
        values = torch.from_numpy(store.decrypted(self._secret)).take(tensor.contents.index)
        if values.isnan().any():
            raise HemmError("Only the elements that the model reads were encrypted. Decrypt a view of those.")
        if values.abs().max() > store.bound:
            raise HemmError(
                f"The result lies outside the proved bound of ±{abs(store.bound * store.unit):.4g}, so its ciphertexts "
                "are damaged. Run the model again."
            )
        return values * store.unit


def _past_the_bound(store: CiphertextStore, slots: Floats, rows: Floats, index: Indices) -> list[Finding]:
    """A model's bound covers every slot, which makes an overflow far likelier to show."""
    (number, lanes), parameters = store.rows, store.evaluator.parameters
    only_shown = store.general or store.junk
    if (sizes := np.abs(rows.ravel()[index] if only_shown else slots)).max() <= store.bound:
        return []
    if only_shown:
        flagged = index[~(sizes <= store.bound)] // store.features
        blocks = flagged // lanes
    else:
        blocks, places = np.nonzero(~(sizes.reshape(store.tiling.blocks(number), -1, lanes) <= store.bound).all(1))
        flagged = (blocks * lanes + places) % number
    wrapped = np.isin(np.arange(store.tiling.blocks(number)), blocks)
    if parameters.scheme == "ckks":
        level = store.ciphertexts.level
        capacity = min(math.prod(parameters.chain[: parameters.limbs(level)]), 2**1000) / parameters.scales[level] / 2
        # No coefficient exceeds the mean magnitude of the slots.
        intact = (np.abs(slots).mean(1) < capacity / 2) & (np.abs(slots).max(1) < _DROWNING * store.bound)
        wrapped &= ~intact.reshape(len(wrapped), -1).all(1)
    # The message leaves the value out: an error may be logged, and a decrypted value can leak the key.
    cause = (
        f"The result lies outside the planned bound of ±{abs(store.bound * store.unit):.4g}, so a value has overflowed "
        "the modulus or left the range of a polynomial. Use a larger bound, or calibrate on inputs like these."
    )
    spoiled = _rows_of(wrapped, store)
    return [Finding(OutOfRange(cause, np.union1d(flagged, spoiled)), spoiled)]


def _read_evidence(evidence: Evidence, slots: Floats, rows: int) -> list[Finding]:
    """Returns the rows that the evidence flags, for a store that has that many."""
    (number, lanes), limit = evidence.store.rows, evidence.store.bound
    # Evidence is never negative, so such a slot shows that its coefficients have wrapped around.
    wrapped = ~((slots.min(1) > -limit / 2) & (slots.max(1) < _DROWNING * limit))
    by_lane, spoiled = slots.reshape(len(slots), -1, lanes), _rows_of(wrapped, evidence.store)
    flagged = np.union1d(np.flatnonzero(by_lane.max(1).ravel()[:number] > limit), spoiled)
    if not len(flagged):
        return []
    layer, certain = _first_layer(evidence, None if wrapped.any() else by_lane[0], flagged)
    cause = f"A value has left the range of {layer!r:.200}{'' if certain else ', or of a later layer'}. {RECALIBRATE}"
    if ties := next((x.name for x in evidence.layers if x.flags_ties and (x.name == layer or not certain)), None):
        cause += f" Or else {ties!r:.200} {TOO_CLOSE}"
    if not evidence.by_row:
        flagged, spoiled = np.arange(rows), np.arange(0)
    return [Finding(OutOfRange(cause, flagged, layer), spoiled)]


def _first_layer(evidence: Evidence, by_lane: Floats | None, flagged: Indices) -> tuple[str, bool]:
    """Returns the first layer that the evidence does not clear, and whether it is certainly to blame."""
    (number, lanes), limit, suspects = evidence.store.rows, evidence.store.bound, evidence.layers
    if by_lane is not None and (copies := copy_numbers(evidence.layers, lanes, number)):
        shared = by_lane[:, SHARED_COPY * number + flagged]

        def shows(copy: int) -> bool:
            if copy == SHARED_COPY:
                return True
            own = by_lane[:, copy * number + flagged] - shared
            return bool((own > _SHARE_OF_LIMIT * limit + _SHARE_OF_SHARED * np.abs(shared)).any())

        if first := next(filter(shows, copies.values()), None):
            suspects = tuple(layer for layer, copy in copies.items() if copy == first)
    return suspects[0].name, len({layer.name for layer in suspects}) == 1


def _rows_of(blocks: NDArray[np.bool_], store: CiphertextStore) -> Indices:
    return np.flatnonzero(blocks.repeat(store.rows.lanes)[: store.rows.number])
