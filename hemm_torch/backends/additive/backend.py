"""What the backends of the additive schemes share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from hemm_torch.backends.additive.circuit import Circuit
from hemm_torch.backends.additive.parameters import AdditiveParameters
from hemm_torch.backends.protocol import Ciphertext, KeyMaterial
from hemm_torch.core.counts import Counts
from hemm_torch.core.errors import HemmError
from hemm_torch.core.parameters import Parameters
from hemm_torch.core.sparse import Floats
from hemm_torch.core.traits import Traits


@dataclass(frozen=True)
class AdditiveTraits(Traits):
    max_ring_degree: int = 1
    max_prime_bits: int = 0
    hybrid_key_switching: bool = False
    centred_digits: bool = False

    def admits(self, parameters: Parameters) -> bool:
        return isinstance(parameters, AdditiveParameters)


class Prices(NamedTuple):
    """Seconds for one ciphertext, on two cores."""

    addition: float
    encryption: float
    decryption: float


class AdditiveBackend(ABC):
    """It has the protocol's keys, encryption and bytes. Circuits take the place of its arithmetic."""

    traits: ClassVar[Traits] = AdditiveTraits()

    @property
    @abstractmethod
    def prices(self) -> Prices: ...

    @abstractmethod
    def evaluate(self, keys: KeyMaterial, circuit: Circuit, xs: Sequence[Ciphertext]) -> list[Ciphertext]:
        """The circuit's outputs for each run of as many ciphertexts as it has inputs."""

    @abstractmethod
    def shift(self, keys: KeyMaterial, xs: Sequence[Ciphertext], values: Sequence[int]) -> list[Ciphertext]:
        """Adds `values` to each run of that many ciphertexts."""

    def seconds(self, counts: Counts, limbs: int = 0) -> float:
        prices = self.prices
        return (
            counts.additions * prices.addition
            + counts.encryptions * prices.encryption
            + counts.decryptions * prices.decryption
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise HemmError("An additive scheme runs only what hemm.convert has planned. Put the operation in the model.")

    encode = add = add_plain = add_scalar = truncate = rescale = combine = _refuse
    multiply_plain = multiply = rotate = rotate_sum = _refuse


def rounded(slots: Floats) -> list[int]:
    """This is where a real input is quantized."""
    values: list[int] = np.rint(slots).astype(np.int64).ravel().tolist()
    return values


def out_of_range(parameters: AdditiveParameters) -> HemmError:
    # The message leaves the value out, as an error may be logged.
    return HemmError(
        f"A result lies outside its proved bound of ±2**{parameters.value_bits}, so its ciphertext is damaged or was "
        "not computed by this model. Run the model again."
    )
