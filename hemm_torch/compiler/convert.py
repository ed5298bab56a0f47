"""`convert`, from top to bottom."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from hemm_torch.approx.activation import Approximation
from hemm_torch.backends.cache import PlaintextCache
from hemm_torch.compiler.additive.planner import plan_additive
from hemm_torch.compiler.approximation import approximate, calibrated_nodes
from hemm_torch.compiler.arrangement import common_batch
from hemm_torch.compiler.bootstrapping.choice import decide
from hemm_torch.compiler.calibration import FEW_ROWS, calibration_rows
from hemm_torch.compiler.capture import capture
from hemm_torch.compiler.composites import expand_composites
from hemm_torch.compiler.concealment import factors_as_layers, require_no_tape_constants
from hemm_torch.compiler.demands import find_demands
from hemm_torch.compiler.describe import write_plan, write_spec
from hemm_torch.compiler.exact import ExactSizer, require_exact
from hemm_torch.compiler.executor import Executor, Runner
from hemm_torch.compiler.feature_sizes import find_sizes, with_sizes
from hemm_torch.compiler.fusion import fuse
from hemm_torch.compiler.graph import Graph, Node, Pointwise
from hemm_torch.compiler.lowering import lower
from hemm_torch.compiler.memory import within_memory
from hemm_torch.compiler.model import EncryptedModel
from hemm_torch.compiler.options import Options
from hemm_torch.compiler.planner import Planner
from hemm_torch.compiler.product_planner import plan_product
from hemm_torch.compiler.ranges import default_margin, find_ranges
from hemm_torch.compiler.sizing import CkksSizer
from hemm_torch.compiler.softmax import expand_softmaxes
from hemm_torch.compiler.verification import Captured
from hemm_torch.core.errors import HemmError
from hemm_torch.core.observation import observed
from hemm_torch.core.sparse import Floats
from hemm_torch.nn.activation import Approximated
from hemm_torch.nn.registry import copied, swapped_copy


@observed("convert")
def convert(
    module_or_function: nn.Module | Callable[..., Any],
    example: Any,
    *,
    calibration: Any = None,
    margin: float | None = None,
    precision: float = 10,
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
) -> EncryptedModel:
    """Plans a model, or a function of tensors, for encrypted inputs like `example`. The original is left as it is.

    Args:
        example: A tensor, a tuple, or a dict of keyword arguments. Its tensors will be encrypted, except those
            wrapped in `hemm.plain`.
        calibration: A batch, or an iterable of them, that fixes the value ranges. By default the example.
        margin: How far each end of a calibrated range moves out, in radii. By default more for fewer inputs.
        precision: Noise stays below `2**-precision` times the largest calibrated output.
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
        gemm_device: A PyTorch device, such as "cuda", for the GEMMs of a model that is one large product.
        bootstrap: Whether to bootstrap. By default it does where that is faster, or where no ring is deep enough.
        memory_bytes: The server's memory, by default this machine's. A plan that would need more is refused.
    """
    options = Options(
        margin,
        precision,
        tolerance,
        backend,
        scheme,
        curve,
        bits,
        algorithm,
        batch_dim,
        batch_sizes,
        encrypt_weights,
        security,
        cache_bytes,
        rlwe_only,
        gemm_device,
        bootstrap,
        memory_bytes,
    )
    if not callable(module_or_function):
        raise HemmError(f"convert takes an nn.Module or a function, not a {type(module_or_function).__name__}.")
    if isinstance(module_or_function, EncryptedModel):
        raise HemmError("This model is converted already. To plan it anew, convert its `network`.")
    with torch.inference_mode(False), torch.no_grad():
        module = swapped_copy(module_or_function).cpu() if isinstance(module_or_function, nn.Module) else None
        # A second copy is run, since a forward may keep its inputs.
        network = module_or_function if module is None else copied(module)
        captured = capture(network, example, batch_dim, gathers=not options.keeps_constants_in_layers)
        inputs = calibration_rows(captured, calibration)
        if (nodes := calibrated_nodes(captured.graph)) and not options.exact and len(inputs[0]) < FEW_ROWS:
            warnings.warn(
                f"The polynomials for {[node.names[0] for node in nodes]} are calibrated on only {len(inputs[0])} "
                "input(s), and others may fall outside their ranges. Pass calibration= with a few hundred real inputs.",
                stacklevel=3,
            )
        executor, series = _plan(captured, inputs, options)
        if module is not None:
            _adopt_ranges(module, series)
        return EncryptedModel(module, executor)


def _plan(captured: Captured, inputs: list[Floats], options: Options) -> tuple[Runner, dict[Pointwise, Approximation]]:
    """The planned model, and the series that were calibrated for it."""
    if options.additive:
        return plan_additive(captured, inputs, options), {}
    interface = captured.interface
    margin = default_margin(len(inputs[0])) if options.margin is None else options.margin
    batches = options.tuned_batches(common_batch(interface.arrangements, captured.example))
    rows = [interface.lead.rows_for(batch) for batch in batches]
    product = None if options.bootstrap else plan_product(captured, inputs, margin, rows, options)
    if product and product.surely_wins:
        return product.executor(), {}
    try:
        executor, series = _plan_slots(captured, inputs, margin, rows, options)
    except HemmError:
        if not product or product.seconds == math.inf:
            raise
        return product.executor(), {}
    seconds = executor.decisions.seconds_for(rows)
    return (product.executor(), {}) if product and product.seconds < seconds else (executor, series)


def _plan_slots(
    captured: Captured, inputs: list[Floats], margin: float, rows: list[int], options: Options
) -> tuple[Executor, dict[Pointwise, Approximation]]:
    interface = captured.interface
    graph, inputs, sizes = _prepared(captured, inputs, options)
    graph = expand_softmaxes(graph, inputs, margin, options.tolerance)
    ranges = find_ranges(graph, inputs, margin)
    chosen: dict[Node, Approximation] = {}
    batched = bool(interface.lead.row_dims)
    if options.exact:
        planner = Planner(graph, partial(lower, graph, None, {}), ExactSizer(graph, ranges, options), options)
        decisions = planner.decide(rows, batched=batched)
    else:
        demands = find_demands(graph, interface.outputs, inputs, ranges)
        chosen = approximate(graph, inputs, ranges, demands.largest, options.tolerance)
        graph, ranges, series = expand_composites(graph, ranges, chosen)
        sizer = CkksSizer(options.backend_type, inputs, demands, options)
        decisions = decide(graph, ranges, partial(lower, graph, ranges, series), sizer, options, rows, batched=batched)
    decisions = within_memory(decisions, options.memory_bytes)

    executor = Executor(
        interface,
        write_spec(interface, graph, ranges, sizes, decisions),
        write_plan(graph, ranges, decisions),
        plain_ranges=[ranges.allowed[node] for node in graph.inputs[len(interface.encrypted) :]],
        plain_dtypes={key: captured.example[key].dtype for key in interface.signature.plain},
        decisions=decisions,
        cache=PlaintextCache(decisions.packer.cache_bytes),
    )
    return executor, {node: use for node, use in chosen.items() if isinstance(node, Pointwise) and not node.exact}


def _prepared(
    captured: Captured, inputs: list[Floats], options: Options
) -> tuple[Graph, list[Floats], dict[Node, Floats]]:
    """The graph and its inputs as these options need them, and what the features of some inputs were divided by."""
    graph, interface = captured.graph, captured.interface
    if options.encrypt_weights:
        require_no_tape_constants(interface.tape)
    if options.keeps_constants_in_layers:
        graph = fuse(factors_as_layers(graph))
    if options.exact:
        require_exact(graph, inputs, options.scheme)
        return graph, inputs, {}
    encrypted = zip(graph.inputs[: len(interface.encrypted)], inputs, strict=False)
    sizes = {node: found for node, rows in encrypted if (found := find_sizes(graph, node, rows)) is not None}
    inputs = [rows / sizes[node] if node in sizes else rows for node, rows in zip(graph.inputs, inputs, strict=True)]
    return with_sizes(graph, sizes), inputs, sizes


def _adopt_ranges(module: nn.Module, series: Mapping[Pointwise, Approximation]) -> None:
    """Makes each approximated layer compute its polynomials on plain tensors too."""
    for name, layer in module.named_modules():
        uses = [
            replace(node.activation, input_range=(use.low, use.high), degree=use.degree)
            for node, use in series.items()
            if not name or node.names[0] == name
        ]
        if isinstance(layer, Approximated) and uses:
            layer.adopt(uses)
