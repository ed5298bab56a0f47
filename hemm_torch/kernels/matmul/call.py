"""A kernel on slots, with the conversions that bring its operands into its layouts and its result out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hemm_torch.core import Indices
from hemm_torch.core.decided import decided
from hemm_torch.ir.cipher import ProgramBuilder, Value
from hemm_torch.ir.weights import Weights
from hemm_torch.kernels.arithmetic import emit_lowered
from hemm_torch.kernels.matmul.algorithm import Kernel, MatrixProduct
from hemm_torch.kernels.transform import LinearTransform, Repack, Select, plan_conversion
from hemm_torch.layouts.tiling import Tiling


class Entry(NamedTuple):
    """How an encrypted operand gets into the layout that the kernel takes."""

    wanted: Tiling
    source: Tiling | None = None
    """The layout that it has to be converted from, if any."""
    first_tile: int = 0
    """Without a conversion, where it starts among ciphertexts that hold it in several layouts."""


@dataclass(frozen=True, eq=False)
class KernelCall:
    kernel: Kernel
    entries: tuple[Entry | None, ...]
    """One for each operand that is a value. A plain one has `None`, since it is encoded in any layout."""
    result: Tiling
    target: Tiling | None = None
    """The layout that the result is converted to, if any."""

    @property
    def is_direct(self) -> bool:
        return self.target is None and not any(entry and entry.source for entry in self.entries)

    @cached_property
    def needs(self) -> tuple[int, ...]:
        """The levels from each operand to the result."""
        own, entries = self.kernel.work.depth + bool(self.target), zip(self.entries, self.kernel.starts, strict=False)
        return tuple(own - start + bool(entry and entry.source) for entry, start in entries)

    @decided
    def conversions(self) -> list[LinearTransform | None]:
        """The schedule of each operand's conversion, and then that of the result's."""
        pairs = [(x.source, x.wanted) if x else (None, None) for x in self.entries] + [(self.result, self.target)]
        return [plan_conversion(source, target) if source and target else None for source, target in pairs]

    def emit(
        self,
        builder: ProgramBuilder,
        operands: Sequence[Value],
        factors: tuple[Indices, Indices | Weights],
        level: int,
        unit: float = 1.0,
        factor: float = 1.0,
    ) -> Value:
        """Emits the product of `factors`, as `MatrixProduct` takes them, with its result at this level and unit.

        Only a call that converts its result can multiply it by a `factor`.
        """
        entered = []
        for x, entry, need, conversion in zip(operands, self.entries, self.needs, self.conversions, strict=False):
            if entry and not conversion and x.type.layout != entry.wanted:
                x = builder.emit(Select, [x], replace(x.type, layout=entry.wanted), entry.first_tile)
            x = emit_lowered(builder, x, level + need) if entry else x
            if conversion:
                converted = builder.slots(conversion.target, x.type.level - 1, x.type.unit)
                x = builder.emit(Repack, [x], converted, conversion)
            entered.append(x)
        own = builder.slots(self.result, level + bool(self.target), unit * factor)
        result = builder.emit(MatrixProduct, entered, own, self.kernel, *factors)
        if conversion := self.conversions[-1]:
            return builder.emit(Repack, [result], builder.slots(conversion.target, level, unit), conversion, factor)
        return result
