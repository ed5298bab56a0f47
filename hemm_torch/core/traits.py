"""The limits and habits of a backend that parameters have to respect."""

from collections.abc import Callable
from dataclasses import dataclass

from hemm_torch.core.parameters import BootstrapParameters, Parameters


@dataclass(frozen=True)
class Traits:
    """What the planner has to know of a backend."""

    max_ring_degree: int
    max_prime_bits: int
    hybrid_key_switching: bool
    """Whether it takes more than one special prime."""
    centred_digits: bool
    """Key switching on digits in [0, q) makes a few slots far noisier than the rest."""
    centred_division: bool = True
    """So does a division by the special primes that rounds down."""
    hoists_sums: bool = False
    """Whether neighbouring terms of a `rotate_sum` that rotate one ciphertext share its decomposition."""
    scheme: str = "ckks"
    switches_modulus: bool = True
    """Whether ciphertexts can drop primes."""
    divides_public_encryptions: bool = True
    """Whether a public-key encryption sheds its noise in a division by the special primes."""
    least_excess: int = 0
    """The bits by which the special primes must exceed a digit."""
    bootstrapping: str | None = None
    """Its method of bootstrapping, if it has one."""
    own_rule: Callable[[Parameters], bool] = lambda _: True
    """What else the backend asks of the primes."""

    @property
    def max_chain_bits(self) -> int:
        """The largest prime of a ciphertext that one special prime serves."""
        return self.max_prime_bits - self.least_excess

    def admits(self, parameters: Parameters) -> bool:
        return (
            parameters.ring_degree <= self.max_ring_degree
            and max(parameters.chain + parameters.special).bit_length() <= self.max_prime_bits
            and (len(parameters.special) == 1 or self.hybrid_key_switching)
            and (not parameters.rescaling or self.switches_modulus)
            and (not isinstance(parameters, BootstrapParameters) or parameters.method == self.bootstrapping)
            and self.own_rule(parameters)
        )
