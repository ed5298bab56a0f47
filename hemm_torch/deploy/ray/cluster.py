"""A Ray cluster on this machine that talks to no other."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.accelerators import get_all_accelerator_resource_names
from ray._private.node import Node

from hemm_torch.compiler.options import require_number
from hemm_torch.core import HemmError

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this holds on Linux too. Ray then takes the loopback address for its own, and listens only
    # there, where it would otherwise look up the route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
}


@contextmanager
def local_cluster(cpus: int | None = None) -> Iterator[None]:
    """Runs Ray on loopback for the length of a `with` block, by default on all cores.

    Unlike `ray.init()`, it starts no dashboard, looks for no accelerator, and asks no cloud's metadata service.
    """
    if cpus is not None:
        require_number("cpus", cpus, 1, whole=True)
    if ray.is_initialized():
        raise HemmError("Ray is running already. Use that cluster, or call ray.shutdown() first.")
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT),
        # This process has read the environment already. Under `uv run`, each worker would install packages.
        mock.patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
        # Ray has no switch for this process, which probes metadata addresses even without dashboard and statistics.
        mock.patch.object(Node, "start_api_server"),
    ):
        accelerators = dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0.0)
        try:
            ray.init("local", num_cpus=cpus, num_gpus=0, resources=accelerators, include_dashboard=False)
            yield
        finally:
            ray.shutdown()
