"""The product of native/src/packed_rows.rs on the device: weights as polynomials, and then a tree of automorphisms."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hemm_torch.backends.cuda.device import WORD_BYTES, Batch, centred, modulus_words
from hemm_torch.backends.cuda.ntt import Ntt, Row
from hemm_torch.core import Indices


class PackedRows:
    """A ciphertext is `(2, degree)` residues in the NTT domain, and a plaintext `(degree,)`."""

    def __init__(self, ntt: Ntt) -> None:
        self._ntt, self._device, self._degree, (self._prime,) = ntt, ntt.device, ntt.degree, ntt.primes
        self._forward, self._inverse = self._ntt.rows([Row(0, 0, 0)]), self._ntt.inverse_rows([Row(0, 0, 0)])
        self._monomial, self._automorphism = lru_cache(self._new_monomial), lru_cache(self._new_automorphism)

    def multiply(
        self,
        inputs: Sequence[Tensor],
        weights: Tensor,
        keys: Sequence[Tensor],
        sizes: Sequence[int],
        bits: Sequence[int],
    ) -> Tensor:
        """Takes the arguments of `Prime.multiply_packed_rows`, and returns its `(results, 2, degree)` target."""
        device, degree, (chunk, block, fan) = self._device, self._degree, sizes
        xs, key = (torch.stack(list(parts), dim=2) for parts in (inputs, keys))
        # This brings the outputs to the multiples of the chunk, and undoes in advance the doubling of each level.
        alignment = self._monomial(2 * degree + 1 - chunk, pow(fan, -1, self._prime))
        self._transform(xs)
        xs = self._sums(_addresses(xs, 2).reshape(-1, 1), alignment.data_ptr()).view(xs.shape)
        outputs = block * max(1, device.workspace_bytes // (2 * xs[0].nbytes))
        products = torch.cat([self._products(xs, part, chunk, block) for part in weights.split(outputs)])
        for depth in range(1, fan.bit_length()):
            products = self._joined(products, chunk >> depth, key[chunk.bit_length() - 1 - depth], *bits)
        self._transform(products, inverse=True)
        return products

    def _products(self, xs: Tensor, weights: Tensor, chunk: int, block: int) -> Tensor:
        """Returns the product of each block of outputs with each group of rows."""
        (outputs, features), chunks = weights.shape, xs.shape[1]
        cells = F.pad(weights, (0, chunks * chunk - features, 0, -outputs % block)).reshape(-1, block, chunks, chunk)
        polynomials = F.pad(cells.transpose(1, 2).flatten(2), (0, self._degree - block * chunk)).double().contiguous()
        self._transform(polynomials)
        return self._sums(_addresses(xs, 2), _addresses(polynomials, 1)[:, None])

    def _joined(self, xs: Tensor, shift: int, key: Tensor, digit_bits: int, dropped_bits: int) -> Tensor:
        """Makes `(low + X^shift·high) + τ(low - X^shift·high)` of each pair. One without a partner is doubled."""
        device, degree, count, own = self._device, self._degree, len(xs) // 2, _addresses(xs, 2)
        held = self._monomial(0, 1), self._monomial(shift, 1), self._monomial(shift, -1)
        one, up, down = (x.data_ptr() for x in held)
        results = [self._sums(own[[-1, -1]], one)] if len(xs) % 2 else []
        if count:
            sums, differences = (self._sums(own[: 2 * count].reshape(-1, 2), np.array([one, x])) for x in (up, down))
            images = differences.index_select(2, self._automorphism(shift))
            rest = images[:, 1].clone()
            images[:, 1] = 0
            self._transform(rest, inverse=True)
            rest, digits = (rest * 2.0**-dropped_bits).round(), device.empty(len(key), count, degree)
            arguments = modulus_words(self._prime), Batch.of(rest), 0, degree, len(key), digit_bits, digits
            device.launch("split_digits", (count, degree, 1), arguments)
            self._transform(digits)
            terms = np.c_[_addresses(sums, 2), _addresses(images, 2), np.tile(_addresses(key, 2), (count, 1))]
            results.insert(0, self._sums(terms, np.c_[np.full((count, 2), one), _addresses(digits, 1).T]))
        return torch.cat(results)

    def _sums(self, xs: Indices, plaintexts: Indices | int) -> Tensor:
        """Multiplies what lies at these addresses, which broadcast, and sums over their last axis."""
        terms = np.stack(np.broadcast_arrays(xs, plaintexts, 0), axis=-1)
        starts = np.arange(0, terms.size // 3 + 1, terms.shape[-2])
        table, results = (
            self._device.upload(np.r_[starts, terms.ravel()]),
            self._device.empty(len(starts) - 1, 2, self._degree),
        )
        arguments = self._ntt.ring, table, table.data_ptr() + WORD_BYTES * len(starts), Batch.of(results)
        self._device.launch("multiply_plain", (len(results), self._degree, 1), arguments)
        return results

    def _transform(self, polynomials: Tensor, *, inverse: bool = False) -> None:
        """Works in place."""
        rows = polynomials.view(-1, self._degree)
        transform, table = (self._ntt.inverse, self._inverse) if inverse else (self._ntt.forward, self._forward)
        transform(table, len(rows), Batch.of(rows), Batch.of(rows))

    def _new_monomial(self, power: int, factor: int) -> Tensor:
        turns, position = divmod(power, self._degree)
        values = self._device.upload(np.eye(1, self._degree, position) * centred((-1) ** turns * factor, self._prime))
        self._transform(values)
        return values

    def _new_automorphism(self, shift: int) -> Tensor:
        """Returns the automorphism that negates X^shift, as a permutation of the NTT domain."""
        degree = self._degree
        reverse = np.arange(degree).reshape((2,) * (degree.bit_length() - 1)).T.ravel()
        return self._device.upload(reverse[(2 * reverse + 1) * (1 + degree // shift) % (2 * degree) // 2])


def _addresses(x: Tensor, dims: int) -> NDArray[Any]:
    """Returns the address of each item of a contiguous tensor, whose items have that many dimensions."""
    shape = x.shape[:-dims]
    return x.data_ptr() + np.arange(shape.numel()).reshape(shape) * (x.nbytes // shape.numel())
