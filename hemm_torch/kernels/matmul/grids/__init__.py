"""Arrays of slot vectors. An algorithm that is written on them runs on ciphertexts, on plain values, or counts."""

from hemm_torch.kernels.matmul.grids.algorithm import ProductAlgorithm
from hemm_torch.kernels.matmul.grids.grid import Grid, runs, total
from hemm_torch.kernels.matmul.grids.kernel import GridKernel
from hemm_torch.kernels.matmul.grids.variant import Cells, Product
