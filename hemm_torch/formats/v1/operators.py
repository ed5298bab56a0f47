"""The PyTorch operators that a saved model may apply to its plain inputs. Each only computes on its arguments."""

import torch

_NAMES = """
    _log_softmax _safe_softmax _softmax _to_copy _unsafe_view abs acos acosh add addcdiv addcmul addmm alias all amax
    amin aminmax any argmax argmin argsort as_strided asin asinh atan atan2 atanh avg_pool2d baddbmm bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm bucketize cat ceil celu clamp
    clamp_max clamp_min clone constant_pad_nd convolution copy copysign cos cosh count_nonzero cummax cummin cumprod
    cumsum deg2rad detach diag_embed diagonal div dot elu embedding empty_like eq erf erfc erfinv exp exp2 expand expm1
    fill flip floor floor_divide fmax fmin fmod frac full_like gather ge gelu gt hardsigmoid hardswish hardtanh hypot
    index index_add index_copy index_fill index_put index_select isfinite isin isinf isnan isneginf isposinf le
    leaky_relu lerp lift_fresh linalg_vector_norm log log10 log1p log2 log_sigmoid_forward logaddexp logical_and
    logical_not logical_or logical_xor logit logsumexp lt masked_fill masked_scatter masked_select max
    max_pool2d_with_indices maximum mean median min minimum mish mm mul mv nan_to_num native_batch_norm
    native_group_norm native_layer_norm ne neg new_empty new_full new_ones new_zeros nonzero ones_like permute polar pow
    prod rad2deg reciprocal reflection_pad1d reflection_pad2d relu remainder repeat repeat_interleave replication_pad1d
    replication_pad2d roll round rsqrt rsub scatter scatter_add scatter_reduce searchsorted select select_scatter sgn
    sigmoid sign signbit silu sin sinc sinh slice slice_scatter softplus sort split split_with_sizes sqrt squeeze stack
    std sub sum t tan tanh threshold topk transpose tril triu trunc unbind unfold unsafe_split unsqueeze var var_mean
    view view_as_complex view_as_real where xlogy zero zeros_like
"""
_ALLOWED = frozenset(_NAMES.split())


def is_allowed(name: str) -> bool:
    """Whether a saved model may use this operator, named as in `aten.add.Tensor`. In-place forms are allowed too."""
    parts = name.split(".")
    if len(parts) != 3 or parts[0] != "aten" or parts[1].removesuffix("_") not in _ALLOWED:
        return False
    operator = getattr(torch.ops.aten, parts[1], None)
    return operator is not None and parts[2] in operator.overloads()
