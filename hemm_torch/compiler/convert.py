"""`hemm.convert`, which checks its arguments and runs the compiler on a copy of the model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import nn

from hemm_torch.approx.activation import Approximation
from hemm_torch.compiler.options import DEFAULT_PRECISION, Options
from hemm_torch.compiler.pipeline import compile_model
from hemm_torch.compiler.trace.models import as_callable, uncompiled
from hemm_torch.core import observed
from hemm_torch.core.machine import release_memory
from hemm_torch.core.progress import staged_progress
from hemm_torch.ir.graph import Node, Pointwise
from hemm_torch.model.module import EncryptedModel
from hemm_torch.nn.activation import Approximated
from hemm_torch.nn.registry import copied, swapped_copy, unswapped_copy

# Planning such a model leaves gigabytes behind, which its keys will need.
_LARGE_PLAN_BYTES = 2**32


@observed("convert")
def convert(
    module_or_function: nn.Module | Callable[..., Any],
    example: Any,
    *,
    calibration: Any = None,
    margin: float | None = None,
    precision: float = DEFAULT_PRECISION,
    tolerance: float = 0.01,
    backend: str = "auto",
    scheme: str = "ckks",
    curve: str | None = None,
    bits: int | None = None,
    algorithm: str | Mapping[str, str] | None = None,
    batch_dim: int | str | None = "auto",
    batch_sizes: int | Iterable[int] | None = None,
    encrypt_weights: bool = False,
    security: int | None = 128,
    cache_bytes: int = 2**31,
    rlwe_only: bool = False,
    gemm_device: str | None = None,
    bootstrap: bool | None = None,
    memory_bytes: float | None = None,
    bandwidth: float | None = None,
    max_key_bytes: float | None = None,
    progress: bool | None = None,
    check_ranges: bool = True,
    lookup: str = "auto",
) -> EncryptedModel:
    """Plans a model, or a function of tensors, for encrypted inputs like `example`. The original is left as it is.

    Args:
        example: A tensor, a tuple, or a dict of keyword arguments. Its tensors will be encrypted, except those
            wrapped in `hemm.plain`.
        calibration: A batch, or an iterable of them, that fixes the value ranges. By default the example.
        margin: How far each end of a calibrated range moves out, in radii. By default more for fewer inputs.
        precision: Noise stays below `2**-precision` times the largest calibrated output. If it is not given, a
            model that has both approximations and bootstraps may show noise of half of `tolerance` on the calibration.
        tolerance: The error that polynomial approximations may add, relative to the largest output.
        backend: "native" (which "auto" picks), "tenseal", "openfhe", or "simulate", which does not encrypt. With
            "tenseal+native" the client runs Microsoft SEAL and the server the native kernels.
        scheme: "ckks" for real numbers; "bfv" or "bgv", which are exact on whole numbers; or "elgamal" or "paillier",
            which are exact too, have tiny keys, and run only linear layers.
        curve: For "elgamal": "ristretto255", the default, or "p256".
        bits: For "elgamal" and "paillier": the width that real inputs and weights are quantized to. By default the
            least from 8 that meets `tolerance`.
        algorithm: Forces a name from `hemm.algorithms()`, on every layer or as `{layer name: name}`.
        batch_dim: The dimension that may have any size; "auto" finds it, and `None` fixes the shape.
        batch_sizes: The batch sizes to tune for. By default the example's.
        encrypt_weights: Plans for `model.encrypt_weights(public_keys)`, after which the server sees no weights.
        security: 128, 192 or 256 bits. `None` gives a small insecure ring for unit tests.
        cache_bytes: The memory for encoded weights. Those that do not fit are encoded on each call.
        rlwe_only: Keeps the inputs and results of the blas algorithms in plain RLWE ciphertexts, which
            `public_keys.encrypt` can make. The server converts them to the algorithm's format.
        gemm_device: A PyTorch device, such as "cuda", for the GEMMs of a model that runs in coefficients.
        bootstrap: Whether to bootstrap. By default it does where that is faster, or where no ring is deep enough.
        memory_bytes: The server's memory, by default this machine's. A plan that would need more is refused.
        bandwidth: The bytes a second between client and server, which traffic is weighed by. By default 1e9.
        max_key_bytes: A cap on the size of the public keys. A model that cannot keep to it is refused.
        progress: Whether to show the stages and the time remaining, after a few seconds. By default it does on a
            terminal or in a notebook.
        check_ranges: Whether a result carries encrypted evidence that each row has stayed in range. `False` saves
            its cost, and the plan then says which ranges are unchecked.
        lookup: Where an embedding of an encrypted input runs. With "server" the client encrypts one-hot rows. With
            "client" the spec carries the table. "auto" takes the server up to 4096 rows, and warns past that.
    """
    given = dict(locals())
    options = Options(**{option.name: given[option.name] for option in fields(Options)})
    module_or_function = as_callable(module_or_function)
    with torch.inference_mode(False), torch.no_grad(), uncompiled(), staged_progress(options.progress):
        module = swapped_copy(module_or_function).cpu() if isinstance(module_or_function, nn.Module) else None
        network = original = module_or_function
        if isinstance(module_or_function, nn.Module) and module is not None:
            # Further copies are run, since a forward may keep its inputs. All refer to the weights of the first.
            network, original = copied(module, shares_parameters=True), unswapped_copy(module, module_or_function)
        compiled, series = compile_model(network, original, example, calibration, options)
        if module is not None:
            _adopt_ranges(module, series)
        if (compiled.plan.peak_bytes or 0) > _LARGE_PLAN_BYTES:
            release_memory()
        return EncryptedModel(module, compiled)


def _adopt_ranges(module: nn.Module, series: Mapping[Node, Approximation]) -> None:
    """Makes each approximated layer compute its polynomials on plain tensors too."""
    fitted = {x for x in series if isinstance(x, Pointwise) and not (x.exact or x.activation.decision)}
    for name, layer in module.named_modules():
        uses = [
            replace(node.activation, input_range=(use.low, use.high), degree=use.degree)
            for node, use in series.items()
            if isinstance(node, Pointwise) and node in fitted and (not name or node.names[0] == name)
        ]
        if isinstance(layer, Approximated) and uses:
            layer.adopt(uses)
