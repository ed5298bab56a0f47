"""Runs a program on plain numbers, with or without its predicted noise."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np

from hemm_torch.backends.registry import backend_type
from hemm_torch.core import Floats, OutOfRange
from hemm_torch.core.noise import public_encryption
from hemm_torch.ir.cipher import Checked, Operation, Program
from hemm_torch.ir.evidence import TOO_CLOSE
from hemm_torch.ir.stand_ins import Noise
from hemm_torch.kernels.bootstrap.method import BootstrapStep

_VALUES_AT_ONCE = 2**19


def predicted_noise(program: Program, backend: str, seed: int | None = None) -> Noise | None:
    """Returns the noise that this backend would add to the program's values, or `None` under an exact scheme."""
    if program.parameters.scheme != "ckks":
        return None
    traits, generator = backend_type(backend).traits, np.random.default_rng(seed)
    return Noise(program.parameters, traits, generator, program.encrypts_weights)


def emulate(
    program: Program,
    inputs: Sequence[Floats],
    noise: Noise | None = None,
    errors: list[OutOfRange] | None = None,
    before: Callable[[Operation, Sequence[Floats]], Sequence[Floats]] | None = None,
) -> list[Floats]:
    """Returns each output as `(rows, features)` real numbers, given the inputs in that form.

    If `errors` is given, the rows that leave an operation's range are added to it, in the order of the operations.
    `before` sees the operands of each operation, and returns those to use.
    """

    def compute(operation: Operation, values: Sequence[Floats]) -> Floats:
        values = before(operation, values) if before else values
        if errors is not None and (own := violations(operation, values)):
            error = OutOfRange(own[0].cause, np.add(own[0].rows, start), operation.name)
            found.append((operation.result.number, error))
        return operation.noisy(noise, values) if noise else operation.evaluate(values)

    found: list[tuple[int, OutOfRange]] = []
    size, runs = max(1, _VALUES_AT_ONCE // max(x.type.layout.features for x in program.values)), []
    for start in range(0, len(inputs[0]), size):
        values = evaluate(program, [rows[start : start + size] for rows in inputs], compute, noise)
        runs.append([values[x.number] * x.type.unit for x in program.outputs])
    if errors is not None:
        errors += (error for _, error in sorted(found, key=itemgetter(0)))
    return [np.concatenate(parts) for parts in zip(*runs, strict=True)]


def violations(operation: Operation, values: Sequence[Floats]) -> list[OutOfRange]:
    """Returns an error for the rows whose source lies outside the range that the operation is valid on, or none."""
    if (valid := operation.valid_range) is None:
        return []
    what = f"The {'bootstrapped value' if isinstance(operation, BootstrapStep) else 'input'} of {operation.name}"
    errors = valid.violations(what, values[0] * operation.sources[0].type.unit)
    is_tie = isinstance(operation, Checked) and operation.flags_ties
    return [OutOfRange(f"{operation.name} {TOO_CLOSE}", x.rows) for x in errors] if is_tie else errors


def evaluate(
    program: Program,
    inputs: Sequence[Floats],
    compute: Callable[[Operation, Sequence[Floats]], Floats],
    noise: Noise | None = None,
    *,
    keeps_all: bool = False,
) -> dict[int, Floats]:
    """Applies `compute` to each operation. It returns the outputs by number and in their units, or all values."""
    parameters, values = program.parameters, {}
    for (number, own), rows in zip(program.inputs, inputs, strict=True):
        values[number] = rows / own.unit if parameters.scheme == "ckks" else np.rint(rows / own.unit)
        # A product in coefficients counts the noise of its inputs itself.
        if noise and parameters.special:
            values[number] = noise.added(values[number], public_encryption(parameters, noise.traits) / own.scale)
    with np.errstate(all="ignore"):
        for operation, unneeded in zip(program.operations, program.last_reads, strict=True):
            values[operation.result.number] = compute(operation, [values[x.number] for x in operation.sources])
            for number in () if keeps_all else unneeded:
                del values[number]
    return values
