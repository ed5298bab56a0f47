"""A model that runs on the client, except for some layers, which a server runs on ciphertexts."""

from hemm_torch.client.hybrid.model import HybridModel, hybrid

__all__ = ["HybridModel", "hybrid"]
