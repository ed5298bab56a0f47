"""Covers with noise what a result's ciphertexts hold beside the model's outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts
from hemm_torch.backends.protocol import Backend
from hemm_torch.core import EMPTY, Counts, Floats, Indices, Parameters, Work, within
from hemm_torch.core.randomness import uniform_noise
from hemm_torch.ir.cipher import Context, Data, Operation, ProgramBuilder, Value
from hemm_torch.layouts.coefficients import CoefficientLayout
from hemm_torch.layouts.tiling import Tiling

# The noise in each coefficient stays within this many of its standard deviations.
_DEVIATIONS = 8


@dataclass(frozen=True, eq=False)
class MaskUnused(Operation):
    """Adds fresh noise to the `hidden` features, and to the partial sums that a product has left in empty places.

    In coefficients and under an exact scheme the noise is uniform over the modulus, and hides them wholly. The slots of
    CKKS wrap around only together, so there it is as large as keeps the coefficients within `bound`, in units.
    """

    hidden: Indices
    bound: float

    def run(self, context: Context, inputs: Sequence[Data]) -> Ciphertexts:
        evaluator, layout, x = context.evaluator, self.result.type.layout, inputs[0]
        if isinstance(layout, CoefficientLayout):
            ((window, form),), noise = layout.stacks, np.zeros((context.rows, layout.features))
            noise[:, self.hidden] = uniform_noise(context.rows, len(self.hidden)) * (form.basis.modulus / 2)
            addends = [
                context.constants.cache.placed(form.encode(matrix / form.scale)) for matrix in window.take(noise)
            ]
        else:
            unused = np.tile(layout.pack(np.ones((1, layout.features))) == 0, (layout.blocks(context.rows), 1))
            slots = self._scaled(evaluator.parameters, unused * uniform_noise(*unused.shape))
            addends = Constants().get(evaluator, x.level, lambda: slots)
        return Ciphertexts(evaluator.backend.add_plain(list(zip(x.items, addends, strict=True))), x.level)

    def _scaled(self, parameters: Parameters, noise: Floats) -> Floats:
        if parameters.scheme != "ckks":
            return np.rint(noise * parameters.capacity)
        return noise * self.bound * math.sqrt(3 * parameters.ring_degree) / _DEVIATIONS

    def work(self, backend: Backend, rows: int) -> Work:
        layout = self.result.type.layout
        return Work({0: Counts(encodings=layout.tiles)} if isinstance(layout, Tiling) else {})

    @property
    def caches_encodings(self) -> bool:
        return False

    def fits_sources(self) -> bool:
        source, own = self.sources[0].type, self.result.type
        return within(self.hidden, source.layout.features) and own == replace(
            source, layout=_without(source.layout, self.hidden)
        )


def emit_masked(builder: ProgramBuilder, x: Value, shown: Indices, bound: float) -> Value:
    """Returns `x` with nothing left in it but the `shown` features, which are real numbers of up to `bound`."""
    layout = x.type.layout
    hidden = np.delete(np.arange(layout.features), shown) if len(shown) < layout.features else np.arange(0)
    if not len(hidden) and not (isinstance(layout, Tiling) and layout.junk):
        return x
    own = replace(x.type, layout=_without(layout, hidden))
    return builder.emit(MaskUnused, [x], own, hidden, bound / abs(own.unit))


def _without(layout: Tiling | CoefficientLayout, hidden: Indices) -> Tiling | CoefficientLayout:
    if isinstance(layout, CoefficientLayout) or not len(hidden):
        return layout
    sources = np.arange(layout.features) if layout.sources is None else layout.sources
    return replace(layout, sources=np.where(np.isin(sources, hidden), EMPTY, sources), junk=True)
