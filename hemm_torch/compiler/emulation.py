"""Runs a program on plain rows with its predicted noise: the simulator, with each value in one wide ciphertext."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.registry import backend_type
from hemm_torch.backends.simulate import Simulator
from hemm_torch.compiler.graph import stacked_product
from hemm_torch.compiler.program import (
    BootstrapOperation,
    LinearOperation,
    Machine,
    MatMulOperation,
    Operation,
    Program,
    SeriesOperation,
    Site,
    Value,
)
from hemm_torch.compiler.ranges import RECALIBRATE, Interval
from hemm_torch.core import noise
from hemm_torch.core.counts import Counts, Work
from hemm_torch.core.parameters import Parameters
from hemm_torch.core.sparse import Floats
from hemm_torch.core.traits import Traits
from hemm_torch.kernels.bootstrap.registry import bootstrapper_for
from hemm_torch.layouts.tiling import Tiling, power_of_two_above

_VALUES_AT_ONCE = 2**18
_NOISE_ROOM = 1e-4
# Up to here a bootstrap keeps 12 bits.
_BOOTSTRAP_ROOM = 1.5


def _simulated(parameters: Parameters, generator: np.random.Generator | None = None) -> tuple[Simulator, Evaluator]:
    kind = backend_type(Simulator.name, parameters.scheme)
    assert issubclass(kind, Simulator)
    simulator, request = kind(parameters, generator), KeyRequest(relinearization=len(parameters.chain))
    return simulator, Evaluator(simulator, request, request)


def element_wise_work(operation: Operation, entries: Sequence[int], parameters: Parameters) -> Work:
    """On one ciphertext whose sources come at these depths, apart from adding constants."""
    simulator, evaluator = _simulated(parameters)
    inputs = [evaluator.encrypt(np.zeros((1, 1)), operation.depth - depth) for depth in entries]
    simulator.counts_by_limbs.clear()
    site = Site(evaluator, Constants(), Tiling(1, 1, 1), 0, lambda *_: inputs[0], None)
    with np.errstate(over="ignore", invalid="ignore"):
        replace(operation, features=1).blank().run(site, inputs)
    spent = {parameters.limbs(operation.depth - depth): depth for depth in range(operation.depth, min(entries) - 1, -1)}
    counts: dict[int, Counts] = simulator.counts_by_limbs
    return Work({spent[limbs]: own.without_encodings() for limbs, own in counts.items()}, depth=operation.depth)


class Emulator:
    def __init__(
        self,
        program: Program,
        parameters: Parameters,
        traits: Traits,
        generator: np.random.Generator | None = None,
        *,
        encrypted_weights: bool = False,
    ) -> None:
        self._program, self._parameters, self._traits, self._generator = program, parameters, traits, generator
        self._encrypted_weights = encrypted_weights
        _, self._evaluator = _simulated(parameters, generator)
        self._bootstrapper = bootstrapper_for(parameters)

    def __call__(self, inputs: Sequence[Floats], *, check_ranges: bool = False) -> list[Floats]:
        size = max(1, _VALUES_AT_ONCE // max(self._program.features))
        with np.errstate(over="ignore", invalid="ignore"):
            runs = [
                self._run([values[start : start + size] for values in inputs], check_ranges)
                for start in range(0, len(inputs[0]), size)
            ]
        return [np.concatenate(parts) for parts in zip(*runs, strict=True)]

    def _run(self, inputs: Sequence[Floats], check_ranges: bool) -> list[Floats]:
        program, machine = self._program, self._machine(len(inputs[0]))

        def check(position: int, operands: Sequence[Value], _: Ciphertexts) -> None:
            operation = program.operations[position]
            if check_ranges and isinstance(operation, SeriesOperation) and not operation.exact:
                values = self._read(operands[0], machine.tilings[operation.sources[0]]) * operation.series.input_unit
                interval = Interval(operation.series.series.low, operation.series.series.high)
                # Noise may carry a value at the very end of the interval past it, which does no harm.
                inward = values - _NOISE_ROOM * (values - operation.series.series.centre)
                interval.require(f"The input of {operation.names[0]}", inward, RECALIBRATE)
            elif check_ranges and isinstance(operation, BootstrapOperation):
                unit = program.units[operation.sources[0]]
                values = self._read(operands[0], machine.tilings[operation.sources[0]]) * unit
                limit = _BOOTSTRAP_ROOM * operation.bound * unit
                Interval(-limit, limit).require(f"The result of {operation.names[0]}", values, RECALIBRATE)

        results = zip(program.outputs, program.run(machine, self._encrypt(machine, inputs), check), strict=True)
        return [self._read(x, machine.tilings[value]) * program.units[value] for value, x in results]

    def _encrypt(self, machine: Machine, inputs: Sequence[Floats]) -> list[Ciphertexts]:
        scaled = (values / unit for values, unit in zip(inputs, self._program.units, strict=False))
        if self._generator is not None and not self._traits.divides_public_encryptions:
            deviation = noise.public_encryption(self._parameters, self._traits) / self._parameters.scales[-1]
            scaled = (self._noisy(values, deviation) for values in scaled)
        return [
            self._evaluator.encrypt(tiling.pack(values), self._program.depth)
            for values, tiling in zip(scaled, machine.tilings, strict=False)
        ]

    def _read(self, x: Ciphertexts, tiling: Tiling) -> Floats:
        return tiling.unpack(x.items[0].values[None] / self._parameters.scales[x.level], tiling.lanes)

    def _machine(self, rows: int) -> Machine:
        program = self._program
        tilings = [Tiling(rows * power_of_two_above(features), rows, features) for features in program.features]

        def multiply(position: int, inputs: Sequence[Value], _: Constants) -> Ciphertexts:
            operation = program.operations[position]
            assert isinstance(operation, LinearOperation | MatMulOperation)
            values = [self._read(x, tilings[source]) for x, source in zip(inputs, operation.sources, strict=True)]
            products = self._product(operation, values, inputs[0].level)
            # A public-key encryption has the noise of a rescale.
            slots = tilings[len(program.input_features) + position].pack(products)
            return self._evaluator.encrypt(slots, program.depth - operation.depth)

        return Machine(self._evaluator, Constants(), tilings, multiply, self._bootstrapper)

    def _product(self, operation: LinearOperation | MatMulOperation, values: list[Floats], level: int) -> Floats:
        if self._generator is None:
            switching = weight_noise = 0.0
        else:
            parameters, scale = self._parameters, self._parameters.scales[level]
            switching = noise.key_switching(parameters, parameters.limbs(level), self._traits) / scale
            encrypted = noise.public_encryption(parameters, self._traits)
            weight_noise = (encrypted if self._encrypted_weights else noise.encoding(parameters)) / scale
        rotated = [self._noisy(x, switching * operation.noise_gain) for x in values]
        if isinstance(operation, MatMulOperation):
            products = stacked_product(rotated[0][:, operation.left], rotated[1][:, operation.right])
            # Each term may be rescaled and rotated on its own before the sum.
            return operation.factor * self._noisy(products, switching * math.sqrt(operation.left.shape[-1]))
        groups = operation.groups
        norms = np.linalg.norm(values[0][:, None] if groups is None else values[0][:, groups], axis=2)
        deviation = (weight_noise * operation.noise_gain * norms).repeat(operation.weights.shape[0], axis=1)
        return self._noisy(operation.weights.apply(rotated[0], groups), deviation)

    def _noisy(self, values: Floats, deviation: Floats | float) -> Floats:
        return values if self._generator is None else values + deviation * self._generator.standard_normal(values.shape)
