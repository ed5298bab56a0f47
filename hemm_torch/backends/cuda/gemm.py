"""Matrix products modulo a prime, as floating-point GEMMs of digits. PyTorch hands those to cuBLAS."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from hemm_torch.backends.coefficients.gemm import Digits, Split
from hemm_torch.backends.cuda.device import THREADS, WORD_BYTES, Batch, Device, centred, modulus_words

_MOST_COLUMNS = 2**20


def multiply(
    device: Device, prime: int, split: Split, left: Tensor, right: Batch, targets: Batch, columns: range
) -> None:
    """Writes these columns of `left @ right`. `left` holds `(n, m)` integers, and the batches hold rows of residues."""
    (n, m), modulus = left.shape, modulus_words(prime)

    def digits(rows: Batch, height: int, own: range, kind: Digits) -> Tensor:
        parts = device.empty(kind.number, height, len(own))
        arguments = modulus, rows, own.start, len(own), kind.number, kind.bits, parts
        device.launch("split_digits", (height, len(own), 1), arguments)
        return parts

    lefts = digits(Batch.of(left), n, range(m), split.left).view(-1, m)
    places = product(range(split.right.number), range(split.left.number))
    powers = [2 ** (place * split.right.bits + digit * split.left.bits) for place, digit in places]
    factors = device.upload(np.array([centred(power, prime) for power in powers]))
    column_bytes = WORD_BYTES * split.right.number * (m + len(lefts))
    width = min(_MOST_COLUMNS, THREADS * max(1, device.workspace_bytes // (THREADS * column_bytes)))
    for start in range(0, len(columns), width):
        own = columns[start : start + width]
        rights, products = digits(right, m, own, split.right), device.empty(split.right.number, len(lefts), len(own))
        for first in range(0, m, split.run):
            for factor, result in zip(rights, products, strict=True):
                torch.mm(lefts[:, first : first + split.run], factor[first : first + split.run], out=result)
            arguments = modulus, products, factors, len(powers), targets, own.start, len(own), first > 0
            device.launch("join_digits", (n, len(own), 1), arguments)
