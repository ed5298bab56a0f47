// All kernels, which compile as one module for every ring.
#include "arithmetic.cu"
#include "coefficients.cu"
#include "gemm.cu"
#include "keyswitch.cu"
#include "ntt.cu"
