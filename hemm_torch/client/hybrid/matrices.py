"""Converts a hybrid's linear layers so that they take rows of any size, and those that read one input take it together.

The client scales each row until it fills the allowed range, and scales the result back. A bias has to be scaled with
it, so it becomes the weights of one more feature, to which the client gives a constant before it scales.

    q = x @ Wq + bq      becomes    [q, k] = [x, c] @ [[Wq,     Wk    ],
    k = x @ Wk + bk                                    [bq / c, bk / c]]
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hemm_torch.compiler.convert import convert
from hemm_torch.compiler.options import require_number
from hemm_torch.compiler.parameters.coefficients import NOISE_SAFETY
from hemm_torch.compiler.trace.capture import capture
from hemm_torch.core import HemmError
from hemm_torch.ir.graph import Linear, Sum
from hemm_torch.kernels.matmul.blas.packed_rows import least_deviation
from hemm_torch.model.module import EncryptedModel
from hemm_torch.model.plain_program import PlainProgram, Register
from hemm_torch.model.preparation import Preparation
from hemm_torch.model.spec import Spec
from hemm_torch.nn.registry import copied, swapped_copy, unswapped_copy

_FEATURES_AT_ONCE = 512
_CALIBRATION_ROWS = 64
# A scaled row has about the 2-norm of this many features at the end of the range.
_FULL_FEATURES = 16
_MOST_BITS = 16
# Noise follows the largest input of a row. It must leave this many bits of the calibrated outputs, and one less in use.
_LEAST_BITS = 8


@dataclass(frozen=True)
class Columns:
    """Where a linear layer's outputs lie in the answer to its request."""

    request: str
    """The first of the layers that share the request."""
    start: int
    stop: int
    constant: float | None
    """The further feature of each row, if one of those layers has a bias."""
    largest: float
    """Its largest calibrated output, rounded up."""
    most_ratio: float
    """A row is lost in noise if its size is this many times its largest output, and this many times `largest`."""


class Affine(NamedTuple):
    """A layer with the `(outputs, features)` weights and the bias of all that it computes."""

    network: nn.Module
    weights: Tensor
    bias: Tensor


def as_affine(layer: nn.Module, example: Any) -> Affine | None:
    """Returns the layer as a matrix, if its trace proves that it is one. The example is `(tokens, features)`."""
    if not (isinstance(example, Tensor) and example.is_floating_point()):
        return None
    network, features = swapped_copy(layer).cpu(), example.shape[1]
    traced, original = copied(network, shares_parameters=True), unswapped_copy(network, layer)
    try:
        captured = capture(traced, original, example[:2].cpu(), 0)
    except HemmError:  # `convert` will say the same, with the layer's name.
        return None
    graph, interface, output = captured.graph, captured.interface, captured.interface.structure
    is_matrix = (
        all(isinstance(node, Linear | Sum) for node in graph.nodes)
        and any(isinstance(node, Linear) and node.weights.is_dense for node in graph.nodes)
        and [node.features for node in graph.inputs] == [features]
        and not captured.preparation.is_needed
        and interface.outputs == [output]
        and (len(output.arrangement.shape), output.dtype) == (2, example.dtype)
    )
    if not is_matrix:
        return None

    def run(rows: Any) -> Tensor:
        return torch.from_numpy(graph.evaluate([rows])[graph.outputs[0]][:, output.columns])

    bias, dtype = run(np.zeros((1, features))), torch.promote_types(example.dtype, torch.float32)
    starts = range(0, features, _FEATURES_AT_ONCE)
    units = (np.eye(min(_FEATURES_AT_ONCE, features - start), features, start) for start in starts)
    return Affine(network, torch.cat([(run(rows) - bias).to(dtype) for rows in units]).T, bias[0].to(dtype))


class Request:
    """Linear layers that read one input, as one matrix. `calibration` has that input as `(rows, features)`."""

    def __init__(self, layers: Mapping[str, Affine], calibration: Tensor) -> None:
        self._layers, own = layers, layers.values()
        weights, bias = torch.cat([x.weights for x in own]), torch.cat([x.bias for x in own])
        self._constant = _power_of_two(bias.abs().max() / weights.abs().max()) if bias.any() else None
        self._weights = torch.cat([weights, bias[:, None] / self._constant], dim=1) if self._constant else weights
        rows = calibration.cpu().to(weights.dtype)
        self._largest = [float(F.linear(rows, x.weights, x.bias).abs().max()) for x in own]
        self._largest_input = max(float(row_sizes(rows).max()), self._constant or 0)
        # Scaled rows all look alike, so the plan is calibrated on such rows, and on none of the user's.
        self._rows = _scaled_rows(self._weights.shape[1]).to(weights.dtype)
        self._gain = float(F.linear(self._rows, self._weights).abs().max())

    @property
    def lost_bits(self) -> float:
        """How much less precise the calibrated outputs are than those of the plan's own rows."""
        ratio = self._gain * self._largest_input / min(self._largest) if min(self._largest) else math.inf
        return math.log2(max(1.0, ratio))

    @cached_property
    def usual_precision(self) -> float:
        """The precision that gives the calibrated outputs their usual bits, as far as `packed-rows` can."""
        bound, norm = (float(torch.linalg.vector_norm(self._weights, order, dim=1).max()) for order in (1, 2))
        noise = NOISE_SAFETY * least_deviation(bound, norm, math.sqrt(_FULL_FEATURES))
        return min(_MOST_BITS + self.lost_bits, math.log2(self._gain / noise)) if self._gain else 0.0

    @property
    def is_precise(self) -> bool:
        """It is not if large inputs have tiny weights or cancel, or if one layer's outputs dwarf another's."""
        return self.usual_precision - self.lost_bits >= _LEAST_BITS

    def converted(self, options: Mapping[str, Any]) -> dict[str, tuple[EncryptedModel, Columns]]:
        """Returns a model for each layer. All have one plan, which gives the outputs of all side by side."""
        (outputs, features), margin, given = self._weights.shape, options["margin"] or 0, options.get("precision")
        require_number("margin", margin, 0)
        require_number("precision", _MOST_BITS if given is None else given, 1)
        joined = nn.Linear(features, outputs, bias=False, device="meta")
        joined.weight = nn.Parameter(self._weights, requires_grad=False)
        # A caller of the model itself scales nothing, and needs the range of the calibration.
        rows = self._rows * _power_of_two((1 + margin) * self._largest_input)
        precision = self.usual_precision if given is None else given + self.lost_bits
        own = {**options, "precision": precision, "calibration": rows, "margin": 0.0}
        compiled = convert(joined, rows[:2], **own)._compiled
        if self._constant:
            compiled = replace(compiled, spec=_appending(compiled.spec, self._constant))
        most_ratio = _power_of_two(2 ** (precision + 1 - min(_LEAST_BITS, given or _LEAST_BITS)) / self._gain)
        results, start = {}, 0
        for (name, layer), largest in zip(self._layers.items(), self._largest, strict=True):
            ends = start, (start := start + len(layer.bias))
            columns = Columns(next(iter(self._layers)), *ends, self._constant, _power_of_two(largest), most_ratio)
            results[name] = EncryptedModel(layer.network, compiled), columns
        return results


def row_sizes(rows: Tensor) -> Tensor:
    """Returns for each row what its noise is proportional to: its largest value, or more if it has many such."""
    return torch.maximum(
        rows.abs().amax(-1), torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float64) / math.sqrt(_FULL_FEATURES)
    )


def _scaled_rows(features: int) -> Tensor:
    """Returns rows of -1, 0 and 1 that between them use every feature."""
    generator, count = torch.Generator().manual_seed(0), max(_CALIBRATION_ROWS, -(-features // _FULL_FEATURES))
    places = torch.arange(count * _FULL_FEATURES).reshape(count, -1) % features
    signs = 2.0 * torch.randint(2, places.shape, generator=generator) - 1
    rows = torch.zeros(count, features).scatter(1, places[:, :features], signs)
    return torch.cat([rows, -rows[:1]])


def _power_of_two(size: float | Tensor) -> float:
    """Rounds a size up, which makes scaling by it exact, and tells little of it. Zero and infinity give one."""
    return 2.0 ** math.ceil(math.log2(size)) if 0 < size < math.inf else 1.0


def _appending(spec: Spec, constant: float) -> Spec:
    """Returns the spec with a client that appends the constant itself, so that the model takes what the layer takes."""
    ((key, wanted),) = spec.inputs.items()
    rows, features = wanted.arrangement.shape
    call: tuple[str, Any] = "aten.constant_pad_nd.default", ((Register(0), [0, 1], constant), {})
    program = PlainProgram({key: replace(wanted.arrangement, shape=(rows, features - 1))}, 1, [call], [1], 2)
    preparation = Preparation(spec.user_signature, {}, program, {key: torch.float64}, {key: wanted.arrangement})
    return replace(spec, preparation=preparation)
