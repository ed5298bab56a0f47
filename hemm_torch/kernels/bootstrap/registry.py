"""The methods of bootstrapping, by the name that a backend's traits give."""

from typing import Any

from hemm_torch.core import BootstrapParameters, Parameters
from hemm_torch.kernels.bootstrap.method import Bootstrapper
from hemm_torch.kernels.bootstrap.native import NativeBootstrapper
from hemm_torch.kernels.bootstrap.openfhe import OpenFheBootstrapper

METHODS: dict[str, Any] = {"native": NativeBootstrapper, "openfhe": OpenFheBootstrapper}


def bootstrapper_for(parameters: Parameters) -> Bootstrapper | None:
    return METHODS[parameters.method](parameters) if isinstance(parameters, BootstrapParameters) else None
