"""`EncryptedTensor`, and the torch functions that it takes."""

from hemm_torch.tensor import arithmetic, einsum, products, statistics, views
from hemm_torch.tensor.encrypted import EncryptedTensor
from hemm_torch.tensor.products import matmul

__all__ = ["EncryptedTensor", "arithmetic", "einsum", "matmul", "products", "statistics", "views"]
