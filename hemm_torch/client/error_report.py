"""Where a model loses accuracy: to its polynomials or to noise, layer by layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hemm_torch.client.client import Client
from hemm_torch.client.hybrid.probes import tensors_in
from hemm_torch.compiler.additive.executor import AdditiveExecutor
from hemm_torch.compiler.executor import Executor
from hemm_torch.compiler.model import EncryptedModel
from hemm_torch.compiler.plan import table
from hemm_torch.compiler.program import Program, SeriesOperation
from hemm_torch.compiler.reference import values_of
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Floats
from hemm_torch.tensor.encrypted import EncryptedTensor

# The input of a polynomial may lie this share of its radius outside the range, to no harm.
_ROOM = 1e-4


@dataclass(frozen=True)
class LayerError:
    """The largest errors of what a layer hands on, relative to `largest`. They include those of earlier layers."""

    name: str
    largest: float
    """The largest magnitude that PyTorch gives."""
    approximation: float
    """Between the approximated model and PyTorch."""
    noise: float
    """Between the encrypted run and the approximated model."""
    total: float
    """Between the encrypted run and PyTorch."""
    in_range: bool
    """Whether the inputs of its polynomials stayed in their ranges."""

    def cells(self) -> list[str]:
        errors = (f"{error:.1e}" for error in (self.approximation, self.noise, self.total))
        return [self.name, f"{self.largest:.3g}", *errors, "" if self.in_range else "outside its calibrated range"]


@dataclass(frozen=True, repr=False)
class ErrorReport:
    layers: list[LayerError]
    """In the order that they finish."""

    def __getitem__(self, name: str) -> LayerError:
        return {layer.name: layer for layer in self.layers}[name]

    def __repr__(self) -> str:
        header = ["layer", "largest", "approximation", "noise", "total", ""]
        return table([header, *(layer.cells() for layer in self.layers)])


def error_report(model: EncryptedModel, client: Client, /, *args: Any, **kwargs: Any) -> ErrorReport:
    """Runs plain inputs as PyTorch does, through the polynomials, and encrypted, and compares after each layer.

    It decrypts what each layer gives, so it is for whoever holds both the model and the client.
    """
    if not isinstance(model, EncryptedModel) or not isinstance(client, Client):
        raise HemmError("error_report takes a converted model, then its client, then plain inputs.")
    executor = model._executor
    if isinstance(executor, AdditiveExecutor):
        raise HemmError("An additive scheme has no noise or polynomials. Its only error is model.plan.quantization.")
    if not isinstance(executor, Executor):
        return _of_one_product(model, model(*args, **kwargs), client.decrypt(model(client.encrypt(*args, **kwargs))))
    program, inputs = executor.decisions.packings[0].program, executor.graph_inputs(model._bind(args, kwargs))
    exact, approximated = (list(values_of(program, inputs, exact=choice)) for choice in (True, False))
    handed_on, errors = _handed_on(program), {}

    def compare(value: int, result: EncryptedTensor) -> None:
        if value in handed_on:
            rows = client.decrypt(result).numpy()
            pairs = ((approximated[value], exact[value]), (rows, approximated[value]), (rows, exact[value]))
            errors[value] = [_largest(x - y) for x, y in pairs]

    with np.errstate(all="ignore"):
        executor.run(model._bind((client.encrypt(*args, **kwargs),), {}), None, compare)

    outside, layers = _outside_their_ranges(program, approximated), []
    for name in reversed(dict.fromkeys(reversed(handed_on.values()))):
        values = [value for value, owner in handed_on.items() if owner == name]
        largest = max(_largest(exact[value]) for value in values)
        # The digits of the noise could reveal the secret key.
        approximation, noise, total = (
            float(f"{error / (largest or 1):.1e}") for error in np.max([errors[value] for value in values], axis=0)
        )
        layers.append(LayerError(name, largest, approximation, noise, total, name not in outside))
    return ErrorReport(layers)


def _of_one_product(model: EncryptedModel, exact: Any, decrypted: Any) -> ErrorReport:
    pairs = [
        (x.double().numpy(), y.double().numpy()) for x, y in zip(*map(tensors_in, (exact, decrypted)), strict=True)
    ]
    largest = max(_largest(x) for x, _ in pairs)
    noise = float(f"{max(_largest(x - y) for x, y in pairs) / (largest or 1):.1e}")
    return ErrorReport([LayerError(model.plan.steps[0].name, largest, 0.0, noise, noise, True)])


def _largest(values: Floats) -> float:
    return float(np.where(np.isnan(values), np.inf, np.abs(values)).max())


def _handed_on(program: Program) -> dict[int, str]:
    """The values that another layer reads, or that are outputs, each with the name of its layer."""
    names = dict(enumerate((operation.names[0] for operation in program.operations), len(program.input_features)))
    read = {x for operation in program.operations for x in operation.sources if names.get(x) != operation.names[0]}
    return {value: name for value, name in names.items() if value in read or value in program.outputs}


def _outside_their_ranges(program: Program, values: Sequence[Floats]) -> set[str]:
    return {
        operation.names[0]
        for operation in program.operations
        if isinstance(operation, SeriesOperation) and not operation.exact
        for series in [operation.series.series]
        if _largest(values[operation.sources[0]] - series.centre) > (1 + _ROOM) * series.radius
    }
