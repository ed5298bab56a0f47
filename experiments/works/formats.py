"""Conversions between the formats of the BLAS paper."""

from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

import hemm_torch as hemm
from experiments.harness.work import Trial, Work, round_trip
from experiments.works.conversion import Conversion
from experiments.works.products import Shape, uniform_matrices
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format, SharedA
from hemm_torch.backends.coefficients.keys import KeySpec, Kind, by_block, rekeyed
from hemm_torch.backends.coefficients.secret import Secret
from hemm_torch.backends.coefficients.sharing import Merger
from hemm_torch.core.parameters import MODULUS_LIMITS
from hemm_torch.kernels.matmul.blas.problem import Ring

# The conversions run on one prime, with the room for values that a product would leave.
_MODULUS, _SCALE = 2.0**44, 2.0**30
_SHARING_RING = Ring(4096, MODULUS_LIMITS[128][4096])
_FEW_KEY_BYTES = 2**23


@dataclass(frozen=True)
class Transpose(Work):
    """A model that is `hemm.transpose` alone."""

    shape: Shape
    precision: int = 16
    three_keys: bool = False
    calls: int = 3

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": f"transpose {self.shape.n}x{self.shape.m}{' on three keys' * self.three_keys}"}

    @property
    def least_bits(self) -> int:
        return self.precision

    def prepare(self) -> Trial:
        batch, options = uniform_matrices(*self.shape[:2]), {"max_key_bytes": _FEW_KEY_BYTES} if self.three_keys else {}
        conversion = Conversion.of(hemm.transpose, batch, precision=self.precision, **options)
        return conversion.trial(lambda batch: batch[0].T, [batch] * self.calls)


@dataclass(frozen=True)
class TwoSided(Work):
    """`u @ (x @ w)` with plain, square `u` and `w`, between which the planner has to transpose."""

    shape: Shape
    calls: int = 3

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": f"plain × encrypted × plain, {self.shape}"}

    def prepare(self) -> Trial:
        u, x, w = uniform_matrices(self.shape.n, *self.shape)
        return Conversion.of(lambda x: u @ (x @ w), (x,)).trial(lambda batch: u @ (batch[0] @ w), [(x,)] * self.calls)


@dataclass(frozen=True)
class Sharing(Work):
    """Converts `count` ciphertexts to shared-a, or `back` from it."""

    count: int
    back: bool = False
    calls: int = 3

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": f"{self.count} ciphertexts {'from' if self.back else 'to'} shared-a"}

    @property
    def shape(self) -> Shape:
        """That of the product of their matrix with a square one."""
        return Shape(_SHARING_RING.degree, self.count, self.count)

    def prepare(self) -> Trial:
        start, basis = perf_counter(), _SHARING_RING.basis(_MODULUS, 1)
        extended, row = _SHARING_RING.extended(basis), uniform_matrices(1, self.count * basis.degree)[0]
        merger, way_back = Merger(extended, self.count), KeySpec(Kind.FAMILY, extended, self.count)
        formats = Format(basis, _SCALE, False), SharedA(basis, _SCALE, False, group=self.count)
        (source, target), wanted = (formats[::-1], (way_back,)) if self.back else (formats, merger.keys)
        secret = Secret(extended, [size for key in wanted for size in key.families])
        keys = {key: key.generate(secret) for key in wanted}

        def convert(x: Ciphertext) -> Ciphertext:
            if self.back:
                return rekeyed(by_block(keys[way_back]), x.map(lambda part: part[:, 0]))
            return merger(keys, x).map(lambda part: part[:, :, None])

        def decrypt(x: Ciphertext) -> Tensor:
            return torch.from_numpy(target.decrypt(secret, x, (1, row.numel()))).float()

        call = round_trip(lambda x: source.encrypt(secret, x.double().numpy()), convert, decrypt, _nbytes)
        return Trial(call, torch.clone, [row] * self.calls, perf_counter() - start, lambda: sum(x.nbytes for x in keys))


def _nbytes(x: Ciphertext) -> int:
    return len(x.to_bytes())
