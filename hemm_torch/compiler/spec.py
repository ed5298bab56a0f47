"""All that a client needs to make keys and encrypt. It holds no weights."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.compiler.arrangement import Arrangement, float_rows
from hemm_torch.compiler.exact import require_whole
from hemm_torch.compiler.ranges import RECALIBRATE, Interval
from hemm_torch.compiler.signature import Key, Signature, describe
from hemm_torch.core.parameters import Parameters
from hemm_torch.core.sparse import Floats
from hemm_torch.layouts.tiling import Tiling
from hemm_torch.tensor.matrix_store import Layout


@dataclass(frozen=True)
class InputSpec:
    arrangement: Arrangement
    allowed: Interval
    unit: float
    sizes: tuple[float, ...] | None = field(repr=False)
    """What each feature is divided by first, if they differ widely. `allowed` and `unit` apply after that."""
    quantized: bool = False
    """Whether it is rounded to whole units."""


@dataclass(frozen=True)
class PackingSpec:
    lanes: int
    """The rows that one block of ciphertexts holds."""
    seconds: float
    """The predicted time for a block, the client's included."""
    level: int
    tilings: dict[Key, Tiling]


@dataclass(frozen=True)
class Spec:
    backend: str
    parameters: Parameters
    keys: KeyRequest = field(repr=False)
    bound: float | None
    """For general keys, the largest input or result."""
    signature: Signature | None = None
    """`None` for general keys, which serve no model."""
    inputs: dict[Key, InputSpec] = field(default_factory=dict)
    packings: tuple[PackingSpec, ...] = field(default=(), repr=False)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two models if what is encrypted for one suits the other."""
        sizes = [wanted.sizes for wanted in self.inputs.values()]
        layouts = [tiling.fingerprint for packing in self.packings for tiling in packing.tilings.values()]
        return hashlib.sha256(repr((self, self.keys, self.packings, sizes, layouts)).encode()).hexdigest()

    def rows(self, key: Key, tensor: torch.Tensor) -> Floats:
        """Those of an input, checked and divided by their sizes."""
        wanted = self.inputs[key]
        rows, sizes = float_rows(wanted.arrangement, tensor), np.array(wanted.sizes or 1.0)
        wanted.allowed.require(describe(key), rows, RECALIBRATE, sizes)
        if self.parameters.scheme != "ckks" and not wanted.quantized:
            require_whole(describe(key), rows, self.parameters.scheme)
        return rows / sizes if wanted.sizes else rows

    def packing_for(self, rows: int) -> int:
        """The position of the packing that is fastest for this many rows."""
        return min(
            range(len(self.packings)), key=lambda i: -(-rows // self.packings[i].lanes) * self.packings[i].seconds
        )


@dataclass(frozen=True)
class ProductSpec(Spec):
    """For a model that is one product in a coefficient format. Its parameters name its keys."""

    layouts: dict[Key, tuple[Layout, ...]] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> str:
        offsets = [layout.window.offsets for layouts in self.layouts.values() for layout in layouts]
        return hashlib.sha256(repr((self, offsets)).encode()).hexdigest()


@dataclass(frozen=True)
class Origin:
    """What a tensor was encrypted as."""

    fingerprint: str
    key: Key
    packing: int
    claimed: bool = field(default=False, compare=False)
    """Whether it comes from a file, which anyone may have written."""
