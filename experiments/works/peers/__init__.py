"""Works that other libraries run. Orion's environment lacks hemm_torch, so only `openfhe.py` imports that."""

from dataclasses import dataclass
from importlib import import_module

from experiments.harness.work import OPENFHE, OWN, PEERS, Trial, Work


@dataclass(frozen=True)
class Peer(Work):
    """Orion runs "cnn" and "linear", TenSEAL's own tensors "cnn", and Lattigo and OpenFHE their own "bootstrap"."""

    library: str
    workload: str
    batch_size: int = 1

    @property
    def labels(self) -> dict[str, str]:
        return {"Library": self.library, "Work": self.workload, "Batch": str(self.batch_size)}

    @property
    def environment(self) -> str:
        return {"openfhe": OPENFHE, "lattigo": OWN}.get(self.library, PEERS)

    @property
    def least_bits(self) -> int:
        """A peer's precision is reported, and held only to showing that it computed the right thing."""
        return 2

    def prepare(self) -> Trial:
        trial: Trial = import_module(f"{__name__}.{self.library}").prepare(self.workload, self.batch_size)
        return trial
