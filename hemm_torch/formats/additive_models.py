"""The schema of a model under an additive scheme: its graph of whole numbers, and a circuit for each node."""

from typing import Any

import numpy as np

from hemm_torch.backends.additive.circuit import MULTIPLY, Circuit
from hemm_torch.compiler.additive.executor import AdditiveExecutor
from hemm_torch.compiler.additive.layer import Layer, as_map
from hemm_torch.compiler.additive.quantization import WholeGraph
from hemm_torch.compiler.graph import Graph, Linear, Node, PlainInput, Sum
from hemm_torch.formats.arrays import FLOAT_VECTOR, INDICES, with_axes, within
from hemm_torch.formats.codec import BOOL, COUNT, FINITE, POSITIVE, SIZE, Codec, fields, many, optional, record
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader, Writer
from hemm_torch.formats.programs import GROUPS, MATRIX, NAMES, check_map
from hemm_torch.formats.specs import INTERVAL


def _unsigned(dtype: type[np.unsignedinteger[Any]], axes: int) -> Codec:
    fits = with_axes(INDICES, axes).checked(lambda x: require(within(x, np.iinfo(dtype).max), "it is out of range"))
    return fits.through(lambda array: array, lambda array: np.ascontiguousarray(array, dtype))


def _check_circuit(circuit: Circuit) -> None:
    require((circuit.code.shape[1], circuit.ladders.shape[1]) == (4, 2), "its rows have the wrong length")
    operation, target, left, right = circuit.code.astype(np.int64).T
    products, registers = operation == MULTIPLY, circuit.registers
    require(circuit.inputs < registers <= 1 + circuit.inputs + len(target), "it has a wrong number of registers")
    named = (target, left, right[~products], circuit.outputs.astype(np.int64))
    require(all(within(part, registers) for part in named), "it names a register that is not there")
    require(
        within(operation, MULTIPLY + 1) and within(right[products], len(circuit.ladders)), "an operation is unknown"
    )
    require(circuit.ladders[:, 1].max(initial=0) <= 64, "a ladder is too long")


_CIRCUIT = record(
    Circuit,
    inputs=SIZE,
    registers=SIZE,
    code=_unsigned(np.uint32, 2),
    ladders=_unsigned(np.uint64, 2),
    outputs=_unsigned(np.uint32, 1),
).checked(_check_circuit)

# A node has `weights` if it is a linear map, and `factors` if it is a sum.
_NODE = fields(
    names=NAMES,
    sources=many(COUNT, least=1),
    unit=POSITIVE,
    bias=FLOAT_VECTOR,
    weights=optional(MATRIX),
    groups=optional(GROUPS),
    factors=optional(many(FINITE)),
    circuit=_CIRCUIT,
)
_MODEL = fields(
    inputs=many(fields(features=SIZE, unit=POSITIVE, range=INTERVAL), least=1),
    nodes=many(_NODE),
    outputs=many(COUNT, least=1),
    rounds_plain_inputs=BOOL,
)


def write_additive(executor: AdditiveExecutor, writer: Writer) -> Any:
    graph, units = executor.whole.graph, executor.whole.units
    numbers = {node: number for number, node in enumerate((*graph.inputs, *graph.nodes))}
    inputs = [
        {"features": node.features, "unit": units[node], "range": allowed}
        for node, allowed in zip(graph.inputs, executor.whole.ranges, strict=True)
    ]
    nodes = [
        {"weights": None, "groups": None, "factors": None, **vars(node)}
        | {"sources": [numbers[source] for source in node.sources], "unit": units[node], "circuit": layer.circuit}
        for node, layer in zip(graph.nodes, executor.layers, strict=True)
    ]
    parts = {"inputs": inputs, "nodes": nodes, "outputs": [numbers[node] for node in graph.outputs]}
    return _MODEL.write({**parts, "rounds_plain_inputs": executor.rounds_plain_inputs}, writer)


def read_additive(data: Any, reader: Reader, common: dict[str, Any]) -> AdditiveExecutor:
    inputs, described, outputs, rounds = _MODEL.read(data, reader).values()
    encrypted = len(common["spec"].inputs)
    require(len(inputs) == encrypted + len(common["plain_ranges"]), "its graph has other inputs")
    require(len(outputs) == len(common["interface"].outputs), "its graph has other outputs")
    require(len(described) == len(common["plan"].steps), "its plan has other steps")
    nodes = [(Node if number < encrypted else PlainInput)(x["features"]) for number, x in enumerate(inputs)]
    layers = []
    for parts in described:
        require(max(parts["sources"]) < len(nodes), "a node reads a later one")
        nodes.append(node := _node(parts, tuple(nodes[source] for source in parts["sources"])))
        layers.append(Layer(parts["circuit"], as_map(node)[1], node.bias))
    require(max(outputs) < len(nodes), "an output is no node")
    graph = Graph(tuple(nodes[: len(inputs)]), tuple(nodes[number] for number in outputs))
    require(graph.nodes == nodes[len(inputs) :], "its nodes are out of order")
    units = {node: parts["unit"] for node, parts in zip(nodes, (*inputs, *described), strict=True)}
    whole = WholeGraph(graph, units, [parts["range"] for parts in inputs])
    return AdditiveExecutor(**common, whole=whole, layers=layers, rounds_plain_inputs=rounds)


def _node(parts: dict[str, Any], sources: tuple[Node, ...]) -> Linear | Sum:
    names, bias, weights, groups, factors = (parts[x] for x in ("names", "bias", "weights", "groups", "factors"))
    if weights is None:
        fits = factors is not None and [source.features for source in sources] == [len(bias)] * len(factors)
        require(fits, "a sum does not suit its sources")
        return Sum(len(bias), sources, names=names, factors=factors, bias=bias)
    require(len(sources) == 1, "a layer has not one source")
    check_map(weights, groups, sources[0].features, len(bias))
    return Linear(len(bias), sources, names=names, weights=weights, groups=groups, bias=bias, weighted=True)
