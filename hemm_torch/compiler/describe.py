"""Writes the planner's decisions down: as a spec for the client, and as a plan for the reader."""

from itertools import accumulate

from hemm_torch.compiler.graph import Graph, MatMul, Node
from hemm_torch.compiler.memory import peak_bytes
from hemm_torch.compiler.packing import Packing
from hemm_torch.compiler.plan import Plan, Schedule, Step
from hemm_torch.compiler.planner import Decisions
from hemm_torch.compiler.program import BootstrapOperation, SeriesOperation
from hemm_torch.compiler.ranges import Interval, Ranges
from hemm_torch.compiler.spec import InputSpec, PackingSpec, Spec
from hemm_torch.compiler.tracing import Interface
from hemm_torch.core.sparse import Floats


def write_spec(
    interface: Interface, graph: Graph, ranges: Ranges, sizes: dict[Node, Floats], decisions: Decisions
) -> Spec:
    keys = list(interface.encrypted)
    inputs = {
        key: InputSpec(
            interface.encrypted[key], ranges.allowed[node], unit, tuple(sizes[node].tolist()) if node in sizes else None
        )
        # The inputs have the same units in every packing.
        for key, node, unit in zip(keys, graph.inputs, decisions.packings[0].program.units, strict=False)
    }
    packings = tuple(
        PackingSpec(x.lanes, x.total_seconds, x.program.depth, dict(zip(keys, x.blueprint.tilings, strict=False)))
        for x in decisions.packings
    )
    return Spec(
        decisions.backend.name, decisions.parameters, decisions.keys, None, interface.signature, inputs, packings
    )


def write_plan(graph: Graph, ranges: Ranges, decisions: Decisions) -> Plan:
    schedules = [
        Schedule(x.lanes, _steps(graph, ranges, x, bounds), x.client_seconds, x.bytes_up, x.bytes_down)
        for x, bounds in zip(decisions.packings, decisions.bounds, strict=True)
    ]
    backend = decisions.backend(decisions.parameters)
    keys = len(decisions.keys.rotations), backend.key_size(decisions.keys)
    return Plan(backend.name, backend.parameters, schedules, *keys, peak_bytes=peak_bytes(decisions))


def _steps(graph: Graph, ranges: Ranges, packing: Packing, bounds: list[float]) -> list[Step]:
    program = packing.program
    covered = {node: Interval(-bound, bound) for node, bound in zip(graph.outputs, bounds, strict=True)}

    def step(position: int, node: Node) -> Step:
        operation, routine = program.operations[position], packing.routines.get(position)
        series = operation.series.series if isinstance(operation, SeriesOperation) else None
        if series:
            subject, interval = node.sources[0], Interval(series.low, series.high)
        else:
            # Only an output can overflow: modular arithmetic recovers from a wrap before it.
            subject, interval = node, covered.get(node) or ranges.proved.get(node) or ranges.allowed[node]
        before, bootstraps = max(program.entries(position)), isinstance(operation, BootstrapOperation)
        return Step(
            name=operation.names[0],
            folded=operation.names[1:],
            shape=(node.features, node.features) if bootstraps else _shape(node),
            algorithm=routine.name if routine else None,
            degree=series.degree if series else None,
            layout=str(packing.blueprint.tilings[len(graph.inputs) + position]),
            levels=(program.depth - before, program.depth - operation.depth),
            counts=packing.works[position].total,
            seconds=packing.seconds[position],
            range=interval.widened(0),
            proved=ranges.is_proved(subject, interval),
        )

    # A bootstrap follows the operation whose node it shares.
    numbers = accumulate(not isinstance(operation, BootstrapOperation) for operation in program.operations)
    return [step(position, graph.nodes[number - 1]) for position, number in enumerate(numbers)]


def _shape(node: Node) -> tuple[int, ...]:
    if isinstance(node, MatMul):
        return *node.left.shape, node.right.shape[2]
    return node.sources[0].features, node.features
