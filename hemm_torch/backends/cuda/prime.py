"""The public operations of the Rust `Prime`, with the same arguments, on arrays that are on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from hemm_torch.backends.coefficients.basis import prime_for
from hemm_torch.backends.cuda.arrays import DeviceArray
from hemm_torch.backends.cuda.device import Argument, Device, as_word, centred, modulus_words
from hemm_torch.backends.cuda.ntt import Ntt, Row
from hemm_torch.backends.cuda.packed_rows import PackedRows
from hemm_torch.backends.cuda.values import require


class DevicePrime:
    """Each operation works on the runs along the last axis of its target, to which the sources broadcast."""

    def __init__(self, device: Device, degree: int, prime: int) -> None:
        self._device, self._degree, self._prime, self._modulus = device, degree, prime, modulus_words(prime)
        self._ntt = Ntt(device, degree, [prime])
        self._forward, self._inverse = self._ntt.rows([Row(0, 0, 0)]), self._ntt.inverse_rows([Row(0, 0, 0)])

    def combine(self, target: DeviceArray, terms: Sequence[tuple[int, DeviceArray]], kept: bool) -> None:
        rows = target.rows()
        for number, (factor, values) in enumerate(terms):
            arguments = values.rows(target.shape), self._word(factor), kept or number > 0, rows
            self._launch("add_multiple", target.shape, self._modulus, target.shape[-1], arguments)

    def split(self, target: DeviceArray, values: DeviceArray, bits: int) -> None:
        (height, width), count = values.shape, target.shape[1] // values.shape[1]
        digits = self._device.empty(count, height, width)
        self._launch("split_digits", values.shape, self._modulus, values.rows(), 0, width, count, bits, digits)
        target.tensor.unflatten(1, (count, width)).copy_(digits.swapaxes(0, 1))

    def transform(self, target: DeviceArray, source: DeviceArray, inverse: bool) -> None:
        transform, table = (self._ntt.inverse, self._inverse) if inverse else (self._ntt.forward, self._forward)
        transform(table, self._polynomials(target), source.rows(target.shape), target.rows())

    def convolve(self, target: DeviceArray, x: DeviceArray, y: DeviceArray) -> None:
        shape, count, rows = (*target.shape[:-1], *x.shape[-2:]), self._polynomials(target), target.rows()
        self._launch("sum_products", target.shape, self._modulus, shape[-2], x.rows(shape), y.rows(shape), rows)
        self._ntt.inverse(self._inverse, count, rows, rows)

    def substitute(self, target: DeviceArray, source: DeviceArray, exponents: Sequence[int]) -> None:
        require(len(exponents) == len(target) and all(x % 2 for x in exponents), "each needs an odd exponent")
        table, each = self._device.table(exponents), self._polynomials(target) // len(target)
        self._launch("substitute", target.shape, self._degree, table, each, source.rows(target.shape), target.rows())

    def tweak(self, target: DeviceArray, inverse: bool) -> None:
        (height, width), bits = target.shape, self._degree.bit_length() - 1
        require(height == self._degree and not width % height, "a tweak takes N rows of whole polynomials")
        current, spare = target, DeviceArray(self._device, self._device.empty(height, width))
        for stage in range(bits) if inverse else reversed(range(bits)):
            arguments = self._modulus, bits, width, 2**stage, inverse, current.rows(), spare.rows()
            self._launch("tweak_stage", (height // 2, width), arguments)
            current, spare = spare, current
        target[...] = current

    def multiply_packed_rows(
        self,
        target: DeviceArray,
        inputs: Sequence[DeviceArray],
        weights: DeviceArray,
        keys: Sequence[DeviceArray],
        sizes: Sequence[int],
        bits: Sequence[int],
    ) -> None:
        xs, key = ([part.tensor for part in parts] for parts in (inputs, keys))
        target.tensor.copy_(self._packed_rows.multiply(xs, weights.tensor, key, sizes, bits))

    def convert(
        self,
        target: DeviceArray,
        source: DeviceArray,
        sources: Sequence[tuple[DevicePrime, int, float]],
        targets: Sequence[tuple[DevicePrime, Sequence[int]]],
    ) -> None:
        fits = target.shape == (len(targets), *source.shape[1:]) and len(source) == len(sources)
        require(fits, "each prime needs a limb of the same shape")
        table, (*sizes, width) = self._device.table, target.shape[1:]
        origins = table([word for x, factor, part in sources for word in (*x._modulus, x._word(factor), as_word(part))])
        moduli = table([word for x, _ in targets for word in x._modulus])
        weights = table([x._word(weight) for x, own in targets for weight in own])
        arguments = origins, len(sources), moduli, weights, width, source.rows(), target.rows()
        self._device.launch("change_modulus", (math.prod(sizes), width, len(targets)), arguments)

    @cached_property
    def _packed_rows(self) -> PackedRows:
        return PackedRows(self._ntt)

    def _word(self, factor: int) -> int:
        return as_word(centred(factor, self._prime))

    def _polynomials(self, target: DeviceArray) -> int:
        require(target.shape[-1] == self._degree, "a row must be a polynomial")
        return target.size // self._degree

    def _launch(self, kernel: str, shape: Sequence[int], *arguments: Argument) -> None:
        if all(shape):
            self._device.launch(kernel, (math.prod(shape[:-1]), shape[-1], 1), *arguments)


_prime_on = lru_cache(maxsize=256)(DevicePrime)


@prime_for.register
def _prime_for(like: DeviceArray, degree: int, prime: int) -> Any:
    return _prime_on(like.device, degree, prime)
