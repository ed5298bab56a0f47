"""Makes a trial of a model that hemm_torch converts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

import hemm_torch as hemm
from experiments.harness.work import Trial, round_trip, timed

# The BLAS's threads spin this long after a GEMM, which would slow a client on the same cores.
_BLAS_SPIN_SECONDS = 0.12


@dataclass(frozen=True)
class Conversion:
    model: hemm.EncryptedModel
    seconds: float

    @classmethod
    def of(cls, function: Callable[..., Any], example: Any, **options: Any) -> "Conversion":
        return cls(*timed(hemm.convert, function, example, security=128, **options))

    @property
    def notes(self) -> dict[str, float | str]:
        plan = self.model.plan
        products = "; ".join(dict.fromkeys(f"{x.algorithm} ({x.layout})" for x in plan.steps if x.algorithm))
        return {
            "plan": f"N = {plan.parameters.ring_degree}: {products}",
            "convert_seconds": self.seconds,
            "predicted_seconds": sum(step.seconds for step in plan.steps),
            "predicted_bytes": plan.peak_bytes or 0,
            "bootstraps": sum(step.bootstraps for step in plan.steps),
        }

    def trial(
        self,
        reference: Callable[[Any], Tensor],
        batches: Sequence[Any],
        output: Callable[[Any], Tensor] = lambda result: result,
        client: hemm.Client | None = None,
    ) -> Trial:
        """Makes the keys, unless a `client` is given. `output` picks from a result what `reference` gives."""
        own, seconds = timed(lambda: client or hemm.Client(self.model.spec))
        has_gemms = any((step.algorithm or "").startswith("blas") for step in self.model.plan.steps)
        call = round_trip(
            lambda batch: own.encrypt(*_parts(batch)),
            lambda request: self.model(*_parts(request)),
            lambda response: output(own.decrypt(response)),
            lambda message: sum(x.nbytes for x in tree_leaves(message) if isinstance(x, hemm.EncryptedTensor)),
            has_gemms * _BLAS_SPIN_SECONDS,
        )
        return Trial(call, reference, batches, self.seconds + seconds, lambda: own.public_keys.nbytes, self.notes)


def _parts(message: Any) -> tuple[Any, ...]:
    return message if isinstance(message, tuple) else (message,)
