"""The encrypted layers. Given a plain tensor, each computes the same function in the clear, differentiably."""

# Importing these registers their functions and layers.
from hemm_torch.nn import lengths, lookup, pointwise, ranking, recurrent, resampling, transformer  # noqa: F401
from hemm_torch.nn.activation import EncGELU, EncReLU, EncSigmoid, EncSiLU, EncTanh
from hemm_torch.nn.attention import EncAttentionMatMul
from hemm_torch.nn.convolution import EncConv1d, EncConv2d
from hemm_torch.nn.layer_norm import EncLayerNorm, EncRMSNorm
from hemm_torch.nn.linear import EncLinear
from hemm_torch.nn.max_pooling import EncAdaptiveMaxPool1d, EncAdaptiveMaxPool2d, EncMaxPool1d, EncMaxPool2d
from hemm_torch.nn.multihead import EncMultiheadAttention
from hemm_torch.nn.normalization import EncBatchNorm1d, EncBatchNorm2d
from hemm_torch.nn.polynomial import EncPolynomial, EncSquare
from hemm_torch.nn.pooling import EncAdaptiveAvgPool1d, EncAdaptiveAvgPool2d, EncAvgPool1d, EncAvgPool2d
from hemm_torch.nn.softmax import EncSoftmax

__all__ = [
    "EncAdaptiveAvgPool1d",
    "EncAdaptiveAvgPool2d",
    "EncAdaptiveMaxPool1d",
    "EncAdaptiveMaxPool2d",
    "EncAttentionMatMul",
    "EncAvgPool1d",
    "EncAvgPool2d",
    "EncBatchNorm1d",
    "EncBatchNorm2d",
    "EncConv1d",
    "EncConv2d",
    "EncGELU",
    "EncLayerNorm",
    "EncLinear",
    "EncMaxPool1d",
    "EncMaxPool2d",
    "EncMultiheadAttention",
    "EncPolynomial",
    "EncRMSNorm",
    "EncReLU",
    "EncSiLU",
    "EncSigmoid",
    "EncSoftmax",
    "EncSquare",
    "EncTanh",
]
