"""The executor, which runs any program on ciphertexts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from hemm_torch.backends.cache import plaintext_bytes
from hemm_torch.backends.evaluator import Ciphertexts
from hemm_torch.ir.cipher import Context, Data, Encoding, Operation, Program, Type
from hemm_torch.layouts.tiling import Tiling
from hemm_torch.runtime.placement import ON_THE_CPU, Placement

Observer: TypeAlias = Callable[[Operation, Ciphertexts, int], object]
"""Takes an operation that has just run, its result, and the number of rows in that."""

# A batch whose intermediate ciphertexts would take more memory runs in several passes.
_BYTES_IN_A_PASS = 2**30


def execute(
    program: Program,
    context: Context,
    inputs: Sequence[Data],
    observer: Observer | None = None,
    placement: Placement = ON_THE_CPU,
) -> list[Ciphertexts]:
    """Returns the outputs for `context.rows` rows.

    An input is `Ciphertexts`, or else `(rows, features)` plain numbers in its unit. Those are encrypted with the
    client's public key, unless the program takes them in the clear. The ciphertexts of each pass go to the
    `placement`, which must have made the context, and only its outputs come back.
    """
    rows, size, passes = context.rows, rows_in_a_pass(program, context.rows), []
    for start in range(0, rows, size):
        own = replace(context, rows=min(size, rows - start), first_row=start)
        parts = [_part(own, placement, value.type, x) for value, x in zip(program.inputs, inputs, strict=True)]
        passes.append([placement.fetched(own, x) for x in _run(program, own, parts, observer)])
    return [Ciphertexts.join(parts) for parts in zip(*passes, strict=True)]


def rows_in_a_pass(program: Program, rows: int) -> int:
    first = program.inputs[0].type.layout
    block_bytes = 2 * plaintext_bytes(program.parameters, max(program.live_limbs, default=0))
    return first.lanes * max(1, _BYTES_IN_A_PASS // block_bytes) if block_bytes and isinstance(first, Tiling) else rows


def _part(context: Context, placement: Placement, own: Type, x: Data) -> Data:
    """Returns the rows of an input that this pass takes. The first of them begins a block."""
    if not isinstance(tiling := own.layout, Tiling):
        return placement.sent(context, x) if isinstance(x, Ciphertexts) else x
    start = context.first_row
    first, count = start // tiling.lanes, tiling.blocks(context.rows)
    if isinstance(x, Ciphertexts):
        return placement.sent(context, replace(x, items=x.items[first * tiling.tiles : (first + count) * tiling.tiles]))
    # Spare lanes repeat the same rows as they do in the encrypted inputs.
    rows = x[np.arange(start, start + count * tiling.lanes) % len(x)]
    return rows if own.encoding is Encoding.CLEAR else context.evaluator.encrypt(tiling.pack(rows), own.level)


def _run(program: Program, context: Context, inputs: Sequence[Data], observer: Observer | None) -> list[Ciphertexts]:
    values = dict(enumerate(inputs))
    for operation, unneeded in zip(program.operations, program.last_reads, strict=True):
        # Encrypted weights are stored by step, so that their names do not depend on the conversions around them.
        constants = context.constants.within(operation.step if program.encrypts_weights else operation.result.number)
        operands = [values[source.number] for source in operation.sources]
        values[operation.result.number] = result = operation.run(replace(context, constants=constants), operands)
        if observer:
            observer(operation, result, context.rows)
        for number in unneeded:
            del values[number]
    return [values[output.number] for output in program.outputs]
