"""What the backends of the additive schemes share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from hemm_torch.backends.additive.builder import schoolbook_circuit
from hemm_torch.backends.additive.circuit import Circuit
from hemm_torch.backends.additive.parameters import AdditiveParameters
from hemm_torch.backends.protocol import Ciphertext, KeyMaterial
from hemm_torch.core import Counts, Floats, HemmError, Matrix, Parameters, Traits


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
    """A backend with one slot and no levels. All of its arithmetic runs as circuits."""

    traits: ClassVar[Traits] = AdditiveTraits()

    @property
    @abstractmethod
    def prices(self) -> Prices: ...

    @abstractmethod
    def evaluate(self, keys: KeyMaterial, circuit: Circuit, xs: Sequence[Ciphertext]) -> list[Ciphertext]:
        """Returns the circuit's outputs for each run of as many ciphertexts as it has inputs."""

    @abstractmethod
    def shift(self, keys: KeyMaterial, xs: Sequence[Ciphertext], values: Sequence[int]) -> list[Ciphertext]:
        """Adds `values` to each run of that many ciphertexts."""

    def seconds(self, counts: Counts, limbs: int = 0) -> float:
        prices = self.prices
        client = counts.encryptions * prices.encryption + counts.decryptions * prices.decryption
        return counts.additions * prices.addition + client

    def combine(self, keys: KeyMaterial, weights: Matrix, xs: Sequence[Ciphertext]) -> list[Ciphertext]:
        return self.evaluate(keys, schoolbook_circuit(weights), xs)

    def add(self, keys: KeyMaterial, pairs: Sequence[tuple[Ciphertext, Ciphertext]]) -> list[Ciphertext]:
        circuit = schoolbook_circuit(Matrix.from_dense(np.ones((1, 2))))
        return self.evaluate(keys, circuit, [x for pair in pairs for x in pair])

    def truncate(self, xs: Sequence[Ciphertext], limbs: int) -> list[Ciphertext]:
        return list(xs)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise HemmError("An additive scheme runs only what hemm.convert has planned. Put the operation in the model.")

    encode = add_plain = add_scalar = rescale = multiply_plain = multiply = rotate = rotate_sum = _refuse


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
