"""The matrix multiplication algorithms, their registry, and the choice among them."""

from hemm_torch.kernels.matmul.additive import cussen, schoolbook, strassen
from hemm_torch.kernels.matmul.algorithm import Cells, ProductAlgorithm
from hemm_torch.kernels.matmul.blas import residues
from hemm_torch.kernels.matmul.registry import algorithms, register_algorithm
from hemm_torch.kernels.matmul.slots import (
    attention,
    bicyclic,
    bicyclic_block,
    bicyclic_log,
    bicyclic_segmented,
    bicyclic_strassen,
    diagonal,
    e2dm,
    replicate,
    smmhe,
)

__all__ = ["Cells", "ProductAlgorithm", "algorithms", "register_algorithm"]

# Importing an algorithm registers it.
_BUILT_IN = (
    attention,
    bicyclic,
    bicyclic_block,
    bicyclic_log,
    bicyclic_segmented,
    bicyclic_strassen,
    cussen,
    diagonal,
    e2dm,
    replicate,
    residues,
    schoolbook,
    smmhe,
    strassen,
)
