"""Runs a model on the workers of a Ray cluster. It needs the `ray` extra."""

from hemm_torch.deploy.ray.cluster import local_cluster
from hemm_torch.deploy.ray.model import DistributedModel, distribute
from hemm_torch.deploy.ray.traffic import Traffic

__all__ = ["DistributedModel", "Traffic", "distribute", "local_cluster"]
