"""One bootstrap at ring degree 65536, of slots that are uniform in [−1, 1]."""

from dataclasses import dataclass
from time import perf_counter

import torch

from experiments.harness.measurement import WorkFailedError
from experiments.harness.work import OPENFHE, OWN, Trial, Work, round_trip
from experiments.works.peers.inputs import RING_DEGREE, random_slots
from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.registry import open_backend
from hemm_torch.core.parameters import MODULUS_LIMITS
from hemm_torch.ir.cipher import Context
from hemm_torch.kernels.bootstrap.method import BootstrapRequest
from hemm_torch.kernels.bootstrap.registry import METHODS
from hemm_torch.kernels.cost import needed_keys, works_of
from hemm_torch.runtime.executor import execute
from hemm_torch.runtime.placement import Placement

# By grade.
_SCALE_BITS = (40, 40, 44)
_LEVELS_LEFT = 10


@dataclass(frozen=True)
class Bootstrap(Work):
    """It leaves ten levels. On a GPU, the server's time includes the copies to and from it."""

    backend: str = "native"
    grade: int = 0
    ciphertexts: int = 1
    device: str = "cpu"
    ring_degree: int = RING_DEGREE

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": "bootstrap" + f", grade {self.grade}" * bool(self.grade), "Backend": self.backend}

    @property
    def environment(self) -> str:
        return OPENFHE if self.backend == "openfhe" else OWN

    def prepare(self) -> Trial:
        start, method, degree = perf_counter(), METHODS[self.backend], self.ring_degree
        limit, bits = MODULUS_LIMITS[128][degree], _SCALE_BITS[self.grade]
        parameters = method.design(BootstrapRequest(degree, limit, degree // 2, _LEVELS_LEFT, bits, self.grade))
        if parameters is None or parameters.security != 128:
            raise WorkFailedError(f"No secure parameters of {self.backend} leave {_LEVELS_LEFT} levels.")
        bootstrapper, backend = method(parameters), open_backend(self.backend, parameters)
        program, placement = bootstrapper.program(self.ciphertexts), Placement.on(torch.device(self.device))
        request = needed_keys(parameters, works_of(program, backend))
        secret, keys = backend.generate_keys(request)
        evaluator, constants = Evaluator(backend, keys, request), Constants()

        def serve(x: Ciphertexts) -> Ciphertexts:
            with placement.running(Context(evaluator, constants)) as context:
                return execute(program, context, [x], placement=placement)[0]

        call = round_trip(
            lambda slots: evaluator.encrypt(slots.numpy(), bootstrapper.entry_level(1.0)),
            serve,
            lambda y: torch.from_numpy(backend.decrypt(secret, y.items, parameters.scales[y.level])),
        )
        batches = random_slots(self.ciphertexts, degree // 2)
        return Trial(call, torch.clone, batches, perf_counter() - start, lambda: backend.key_size(request))
