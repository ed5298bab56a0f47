"""What the planner asks of each scheme's way of choosing parameters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from hemm_torch.compiler.levels.scaling import Scaling
from hemm_torch.compiler.schedule.slots import Design
from hemm_torch.core import Parameters


class ParameterChooser(ABC):
    """Finds parameters on a given ring that serve some designs."""

    rings: list[int]
    demand: str
    """What the parameters have to hold besides the depth, in words."""

    @abstractmethod
    def estimate(self, ring: int, scalings: Sequence[Scaling]) -> Parameters | None:
        """Quickly returns parameters that are no slower than those of `choose`, or `None` if there are none."""

    @abstractmethod
    def bounds(self, parameters: Parameters, scaling: Scaling) -> list[float]:
        """Returns the largest real number that decrypts, for each output."""

    def choose(self, ring: int, designs: Sequence[Design]) -> Parameters | None:
        return self.estimate(ring, [design.scaling for design in designs])

    def serves(self, parameters: Parameters, design: Design) -> bool:
        return self.choose(parameters.ring_degree, [design]) == parameters
