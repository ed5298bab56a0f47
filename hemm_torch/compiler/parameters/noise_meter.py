"""Measures the noise of programs, by emulating them on a few calibration rows with and without it."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from hemm_torch.approx.step import SHARE_FOR_ERRORS
from hemm_torch.compiler.schedule.slots import Scheduled
from hemm_torch.core import Floats
from hemm_torch.ir.cipher import Operation
from hemm_torch.ir.graph import Pointwise
from hemm_torch.ir.stand_ins import Noise
from hemm_torch.kernels.polynomial import EvaluateSeries
from hemm_torch.runtime.emulator import emulate


class NoiseMeter:
    """It serves all designs of one graph, which compute the same without noise, and so needs that result only once."""

    def __init__(self, inputs: list[Floats], largest: list[float]) -> None:
        self._inputs, self._largest = inputs, largest
        self._outputs: list[Floats] = []
        self._compared: list[Floats] = []

    def errors(self, scheduled: Scheduled, noise: Noise) -> tuple[float, float]:
        """Returns the noise of the outputs, relative to their largest values, and that before comparisons, relative to
        what their gaps allow.

        A row within a gap is flagged, whatever else it shows. So each comparison gets its exact input, moved out of the
        gap, and the noise that follows it is measured on every row.
        """
        before_decisions = [0.0]

        def deciding(
            exact: Iterator[Floats] | None, operation: Operation, values: Sequence[Floats]
        ) -> Sequence[Floats]:
            node = scheduled.nodes[operation.step]
            if not (
                isinstance(operation, EvaluateSeries)
                and isinstance(node, Pointwise)
                and (own := node.activation.decision)
            ):
                return values
            x, centre = values[0] * operation.series.input_unit, operation.series.series.centre
            if exact is None:
                self._compared.append(x)
            else:
                noisy, x = x, next(exact)
                before_decisions.append(float(abs(noisy - x).max() / (SHARE_FOR_ERRORS * own.gap)))
            return [
                (centre + np.copysign(np.maximum(abs(x - centre), own.gap), x - centre)) / operation.series.input_unit
            ]

        self._outputs = self._outputs or emulate(scheduled.program, self._inputs, before=partial(deciding, None))
        noisy = emulate(scheduled.program, self._inputs, noise, before=partial(deciding, iter(self._compared)))
        with np.errstate(invalid="ignore"):
            errors = np.divide([abs(x - y).max() for x, y in zip(noisy, self._outputs, strict=True)], self._largest)
        return float(np.max(errors)), float(np.max(before_decisions))
