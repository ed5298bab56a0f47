"""Takes a model in the forms that people hold, and names the way round for those that cannot be traced."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from hemm_torch.core import HemmError
from hemm_torch.model.module import EncryptedModel

_QUANTIZED = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized", "torchao.", "bitsandbytes.")


def as_callable(model: Any) -> Callable[..., Any]:
    """Returns the module or the function to trace, which is the one inside a compiled or an exported model."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, nn.Module):
        model = model._modules.get("_orig_mod", model)
        _require_ordinary(model)
    if isinstance(model, EncryptedModel):
        raise HemmError("This model is converted already. To plan it anew, convert its `network`.")
    if not callable(model):
        raise HemmError(f"convert takes an nn.Module or a function, not a {type(model).__name__}.{_remedy(model)}")
    function: Callable[..., Any] = model
    return function


def uncompiled() -> AbstractContextManager[Any]:
    """Within this, whatever `torch.compile` has wrapped runs as the Python that it is."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.config.patch(disable=True) if dynamo else nullcontext()


def _remedy(model: Any) -> str:
    is_path = isinstance(model, str | os.PathLike)
    if str(model).lower().endswith(".onnx") if is_path else type(model).__module__.startswith("onnx"):
        return " It does not read ONNX. Give the PyTorch model that was exported, or make one with onnx2torch."
    if hasattr(model, "fit") and hasattr(model, "get_params"):
        return " A scikit-learn estimator computes in NumPy. Copy its coefficients into nn.Linear layers."
    return " Load the model first, and give the module." * is_path


def _require_ordinary(network: nn.Module) -> None:
    tensors = [*network.named_parameters(), *network.named_buffers()]
    for name, part in (*network.named_modules(), *tensors):
        if type(part).__module__.startswith(_QUANTIZED) or getattr(part, "is_quantized", None) is True:
            raise HemmError(
                f"{name or 'The model'} is quantized, and its kernels take no encrypted tensor. Convert the model in "
                "floating point that it was made from. Quantizing would save nothing under encryption."
            )
    for name, x in tensors:
        if nn.parameter.is_lazy(x):
            raise HemmError(f"{name} belongs to a lazy layer, and has no values yet. Call the model once first.")
        if x.is_meta:
            raise HemmError(f"{name} is on the meta device, and has no values. Load the model's weights first.")
        if x.is_floating_point() and x.element_size() == 1:
            raise HemmError(f"{name} is in {x.dtype}, which PyTorch hardly computes in. Call float() on the model.")
