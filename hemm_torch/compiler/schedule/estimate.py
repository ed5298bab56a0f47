"""Predicts what a program costs: its time, its keys, its traffic and its memory."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from hemm_torch.backends.cache import plaintext_bytes
from hemm_torch.backends.protocol import Backend, KeyRequest
from hemm_torch.backends.rotations import composing_keys
from hemm_torch.compiler.problem import PlanningProblem
from hemm_torch.compiler.schedule.slots import Scheduled
from hemm_torch.core import Work
from hemm_torch.ir.cipher import Operation, Program, Value
from hemm_torch.ir.graph import Linear, Node
from hemm_torch.kernels.bootstrap.method import BootstrapStep
from hemm_torch.kernels.bootstrap.registry import bootstrapper_for
from hemm_torch.kernels.cost import USUAL_BANDWIDTH, CostModel, needed_keys, works_of
from hemm_torch.kernels.matmul.algorithm import MatrixProduct
from hemm_torch.model.memory import key_memory

MAX_KEY_BYTES = 2**29
# This leaves out the keys of bootstrapping itself, which are about as large.
_MAX_BOOTSTRAPPED_KEY_BYTES = 2**31
# A packing whose ciphertexts would pass this in memory is used only if nothing else will do.
MAX_BLOCK_BYTES = 2**32
# This is Python with PyTorch.
_PROCESS_BYTES = 2**29
# The allocator rounds each polynomial up, and keeps some that are freed.
_ALLOCATED = 1.15
# A program holds about three arrays for each value: its layout, its indices and its bias.
_BYTES_FOR_A_FEATURE = 24


@dataclass(frozen=True, eq=False)
class Estimate:
    """The cost of one block of a program, in a call with that many `rows`."""

    problem: PlanningProblem
    scheduled: Scheduled
    backend: Backend
    rows: int
    cache_bytes: float

    @property
    def program(self) -> Program:
        return self.scheduled.program

    @property
    def block_rows(self) -> int:
        return self.program.inputs[0].type.layout.block_rows(self.rows)

    def node_of(self, value: Value) -> Node:
        """Returns the node whose step gives this value, or the input that it is."""
        inputs, number = self.problem.graph.inputs, value.number
        return (
            inputs[number]
            if number < len(inputs)
            else self.scheduled.nodes[self.program.operations[number - len(inputs)].step]
        )

    @cached_property
    def works(self) -> list[tuple[Operation, Work, int]]:
        return works_of(self.program, self.backend, self.block_rows)

    @cached_property
    def uncached_works(self) -> list[Work]:
        """The works with only the encodings of every call: those of plain inputs, and those past the cache's room."""
        room, parameters, works = self.cache_bytes, self.backend.parameters, []
        for operation, work, level in self.works:
            works.append(replace(work, counts=dict(work.counts)))
            for spent, counts in work.counts.items():
                if counts.encodings and operation.caches_encodings:
                    size = plaintext_bytes(parameters, parameters.limbs(level - spent))
                    cached = min(counts.encodings, int(room // size))
                    works[-1].counts[spent] = replace(counts, encodings=counts.encodings - cached)
                    room -= cached * size
        return works

    @cached_property
    def keys(self) -> KeyRequest:
        return key_request([self])

    @cached_property
    def seconds(self) -> list[float]:
        """The server's time for each operation."""
        works = zip(self.uncached_works, self.works, strict=True)
        return [CostModel(self.backend, level, self.keys, cached=False).seconds(work) for work, (*_, level) in works]

    @cached_property
    def transfers(self) -> tuple[float, int, int]:
        """The client's seconds, and the bytes that go up and come down."""
        cost, program = CostModel(self.backend), self.program
        sent = (x for x, node in zip(program.inputs, self.problem.graph.inputs, strict=True) if type(node) is Node)
        up, down = (
            [cost.transfer(x.layout, x.level, self.block_rows, up=up) for _, x in values]
            for values, up in ((sent, True), (program.outputs, False))
        )
        if program.checked_layers:
            down.append(cost.transfer(program.inputs[0].type.tiling.with_features(1), 0, self.block_rows, up=False))
        return sum(x.client_seconds for x in up + down), sum(x.nbytes for x in up), sum(x.nbytes for x in down)

    @cached_property
    def total_seconds(self) -> float:
        """The time of a new client's first call: its own work, the link's and the server's."""
        (client, up, down), bandwidth = self.transfers, self.problem.options.bandwidth or USUAL_BANDWIDTH
        server = sum(self.seconds) + sum(work.setup_seconds for _, work, _ in self.works)
        return server + client + (up + down) / bandwidth

    def seconds_for(self, rows: int) -> float:
        return -(-rows // self.block_rows) * self.total_seconds

    @property
    def block_bytes(self) -> int:
        """The memory of the largest value, or of what one operation holds."""
        parameters = self.backend.parameters
        held = [work.held * parameters.limbs(level) // 2 for _, work, level in self.works]
        return 32 * parameters.slots * max([*held, *self.program.limbs])

    def memory(self, keys: KeyRequest) -> tuple[int, int]:
        """Returns the server's memory without any encoded weights, and that of all of those."""
        parameters = self.backend.parameters
        tensors: dict[Hashable, Tensor] = {}
        for node in (node for node in self.problem.graph.nodes if isinstance(node, Linear)):
            node.weights.mapped(lambda x: tensors.setdefault((x.data_ptr(), x.shape), x))
        pairs = zip(self.program.live_limbs, self.works, strict=True)
        limbs = max((live + work.held * parameters.limbs(level) for live, (_, work, level) in pairs), default=0)
        bootstrapper = bootstrapper_for(parameters)
        polynomials = key_memory(self.backend, keys) + 2 * plaintext_bytes(parameters, limbs)
        polynomials += bootstrapper.nbytes(self.program) if bootstrapper else 0
        least = _PROCESS_BYTES + sum(x.nbytes for x in tensors.values()) + int(_ALLOCATED * polynomials)
        least += _BYTES_FOR_A_FEATURE * sum(node.features for node in self.problem.graph.nodes)
        parts = ((x, level - spent) for _, work, level in self.works for spent, x in work.counts.items())
        return least, plaintext_bytes(parameters, sum(x.encodings * parameters.limbs(level) for x, level in parts))


def key_request(estimates: Sequence[Estimate]) -> KeyRequest:
    """Returns the keys for all these programs. If they are too large, power-of-two keys serve the layers' rotations."""
    backend, cap = estimates[0].backend, estimates[0].problem.options.max_key_bytes
    works = [work for estimate in estimates for work in estimate.works]
    own, bootstraps = (
        needed_keys(backend.parameters, [x for x in works if isinstance(x[0], BootstrapStep) == wanted])
        for wanted in (False, True)
    )
    if cap:
        too_large = backend.key_size(own.merged(bootstraps)) > cap
    else:
        too_large = backend.key_size(own) > (_MAX_BOOTSTRAPPED_KEY_BYTES if bootstraps.rotations else MAX_KEY_BYTES)
    if own.rotations and too_large:
        composed = replace(own, rotations=composing_keys(own.rotations, backend.parameters.slots))
        own = min(own, composed, key=backend.key_size)
    return own.merged(bootstraps)


class Rank(NamedTuple):
    """What the planner minimizes, from the most important."""

    too_many_keys: bool
    too_large: bool
    not_as_published: bool
    seconds: float


WORST = Rank(True, True, True, math.inf)


@dataclass(frozen=True, eq=False)
class Candidate:
    """Programs under one set of parameters. The first ones are for the numbers of `rows`, in order."""

    estimates: list[Estimate]
    rows: Sequence[int]

    @property
    def backend(self) -> Backend:
        return self.estimates[0].backend

    @cached_property
    def keys(self) -> KeyRequest:
        return key_request(self.estimates) if len(self.estimates) > 1 else self.estimates[0].keys

    @cached_property
    def rank(self) -> Rank:
        problem, asked = self.estimates[0].problem, self.estimates[: len(self.rows)]
        forced = [
            operation.kernel
            for program, nodes in (estimate.scheduled for estimate in asked)
            for operation in program.operations
            if isinstance(operation, MatrixProduct) and nodes[operation.step] in problem.forced
        ]
        # Keys for coefficients cannot be composed from fewer, so the usual limit counts against them instead.
        cap = problem.options.max_key_bytes or (math.inf if self.backend.parameters.special else MAX_KEY_BYTES)
        return Rank(
            self.backend.key_size(self.keys) > cap,
            any(estimate.block_bytes > MAX_BLOCK_BYTES for estimate in asked),
            not all(kernel.as_published for kernel in forced),
            sum(map(Estimate.seconds_for, asked, self.rows)),
        )
