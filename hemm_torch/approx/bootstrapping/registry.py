"""The methods of bootstrapping, by the name that a backend's traits give."""

from hemm_torch.approx.bootstrapping.method import Bootstrapper
from hemm_torch.approx.bootstrapping.native import NativeBootstrapper
from hemm_torch.approx.bootstrapping.openfhe import OpenFheBootstrapper
from hemm_torch.backends.parameters import BootstrapParameters, Parameters

METHODS: dict[str, type[Bootstrapper]] = {"native": NativeBootstrapper, "openfhe": OpenFheBootstrapper}


def bootstrapper_for(parameters: Parameters) -> Bootstrapper | None:
    return METHODS[parameters.method](parameters) if isinstance(parameters, BootstrapParameters) else None
