"""The limits and properties of a backend that the choice of parameters has to respect."""

from collections.abc import Callable
from dataclasses import dataclass

from hemm_torch.core.exact import ExactParameters
from hemm_torch.core.parameters import BootstrapParameters, Parameters


@dataclass(frozen=True)
class Traits:
    max_ring_degree: int
    max_prime_bits: int
    hybrid_key_switching: bool
    """Whether key switching can use more than one special prime."""
    centred_digits: bool
    """Whether key switching centres its digits on zero. Digits in [0, q) make a few slots far noisier than the rest."""
    centred_division: bool = True
    """Whether the division by the special primes rounds to nearest. Rounding down makes a few slots far noisier."""
    hoists_sums: bool = False
    """Whether neighbouring terms of a `rotate_sum` that rotate one ciphertext share its decomposition."""
    encodes_periods: bool = False
    """Whether it is a `PeriodicBackend`, with plaintexts in subrings and complex slots."""
    shared_product_cost: float = 1.0
    """The time of a product of ciphertexts whose factors serve many others, relative to that of any other."""
    scheme: str = "ckks"
    switches_modulus: bool = True
    """Whether ciphertexts can drop primes."""
    wide_plain_modulus: bool = False
    """Whether the plaintext modulus of an exact scheme may be as large as the primes, or larger."""
    divides_public_encryptions: bool = True
    """Whether a public-key encryption is divided by the special primes, which removes most of its noise."""
    least_excess: int = 0
    """The number of bits by which the product of the special primes must exceed each digit."""
    bootstrapping: str | None = None
    """The name of the backend's bootstrapping method, or `None` if it cannot bootstrap."""
    own_rule: Callable[[Parameters], bool] = lambda _: True
    """Tests any further condition that the backend puts on the parameters."""

    @property
    def max_chain_bits(self) -> int:
        """The most bits that a ciphertext's prime may have when there is one special prime."""
        return self.max_prime_bits - self.least_excess

    def admits(self, parameters: Parameters) -> bool:
        return (
            parameters.ring_degree <= self.max_ring_degree
            and max(parameters.chain + parameters.special).bit_length() <= self.max_prime_bits
            and (len(parameters.special) == 1 or self.hybrid_key_switching)
            and (not parameters.rescaling or self.switches_modulus)
            and (not isinstance(parameters, BootstrapParameters) or parameters.method == self.bootstrapping)
            and (self.wide_plain_modulus or not _has_wide_plain_modulus(parameters))
            and self.own_rule(parameters)
        )


def _has_wide_plain_modulus(parameters: Parameters) -> bool:
    primes = parameters.chain + parameters.special
    return isinstance(parameters, ExactParameters) and parameters.plain_modulus >= min(primes) // 2
