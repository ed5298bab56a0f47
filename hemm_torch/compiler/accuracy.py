"""Compares a finished program with the exact model on calibration rows. Nothing is encrypted or decrypted for it."""

from collections.abc import Sequence

import numpy as np

from hemm_torch.compiler.options import Options
from hemm_torch.core import Floats
from hemm_torch.ir.cipher import Program
from hemm_torch.model.interface import Output
from hemm_torch.runtime.emulator import emulate, predicted_noise

# A large model is measured on as many rows, spread evenly, as have this many values in all its layers.
_MOST_VALUES = 2**27


def accuracy(
    program: Program, inputs: Sequence[Floats], exact: Sequence[tuple[Output, Floats]], options: Options
) -> dict[str, float]:
    """Returns the planned precision, and the largest error through the polynomials and the predicted noise.

    `exact` has each output with the `(rows, features)` of its node. Errors are relative to an output's largest value.
    """
    values = len(inputs[0]) * sum(value.type.layout.features for value in program.values)
    rows, noise = slice(None, None, -(-values // _MOST_VALUES)), predicted_noise(program, options.backend, seed=0)
    results = emulate(program, [x[rows] for x in inputs], noise, [])
    errors = (
        np.abs(result - wanted[rows])[:, output.columns].max() / (np.abs(wanted[:, output.columns]).max() or 1.0)
        for result, (output, wanted) in zip(results, exact, strict=True)
    )
    planned = {"precision_bits": float(options.precision), "tolerance": options.tolerance}
    return planned | {"calibration_error": float(max(errors)), "calibration_rows": len(results[0])}
