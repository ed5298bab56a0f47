"""From a traced model to circuits, a spec and a plan."""

from typing import cast

from hemm_torch.backends.additive.backend import AdditiveBackend
from hemm_torch.backends.additive.parameters import (
    CURVES,
    PAILLIER_BITS,
    AdditiveParameters,
    ElGamalParameters,
    PaillierParameters,
)
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.registry import open_backend
from hemm_torch.compiler.additive.executor import AdditiveExecutor
from hemm_torch.compiler.additive.layer import Layer, as_map
from hemm_torch.compiler.additive.plan import AdditivePlan, AdditiveStep
from hemm_torch.compiler.additive.quantization import WholeGraph, is_whole
from hemm_torch.compiler.additive.widths import Quantizer, has_whole_constants
from hemm_torch.compiler.arrangement import common_batch
from hemm_torch.compiler.fusion import fuse
from hemm_torch.compiler.graph import Graph, Linear, MatMul, Node, PlainInput, Product, Sum
from hemm_torch.compiler.options import Options
from hemm_torch.compiler.plan import Schedule, Step
from hemm_torch.compiler.planner import forced_algorithms
from hemm_torch.compiler.ranges import Interval, default_margin, find_ranges
from hemm_torch.compiler.spec import InputSpec, PackingSpec, Spec
from hemm_torch.compiler.verification import Captured
from hemm_torch.core.counts import Counts
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Floats
from hemm_torch.kernels.matmul.additive.choice import choose_additive
from hemm_torch.kernels.matmul.algorithm import WholeMap
from hemm_torch.kernels.matmul.registry import NotApplicable
from hemm_torch.layouts.tiling import Tiling


def plan_additive(captured: Captured, inputs: list[Floats], options: Options) -> AdditiveExecutor:
    interface, graph = captured.interface, fuse(captured.graph)
    _require_affine(graph, options.scheme)
    margin = default_margin(len(inputs[0])) if options.margin is None else options.margin
    allowed = find_ranges(graph, inputs, margin).allowed
    ranges = [allowed[node] for node in graph.inputs]

    # A float tensor is taken for whole numbers only if the entire model is one of whole numbers.
    rounds = options.bits is not None or not (has_whole_constants(graph) and all(map(is_whole, inputs)))
    real = [rounds and captured.example[key].is_floating_point() for key in interface.encrypted]
    real += [rounds] * (len(inputs) - len(real))
    scheme = ElGamalParameters if options.scheme == ElGamalParameters.scheme else PaillierParameters
    whole, quantization = Quantizer(graph, inputs, ranges, real, scheme).quantized(options.bits, options.tolerance)
    parameters = _parameters(options, whole.value_bits)
    backend = open_backend(options.backend, parameters)

    batch = options.tuned_batches(common_batch(interface.arrangements, captured.example))[0]
    rows, forced = interface.lead.rows_for(batch), forced_algorithms(whole.graph, options.algorithm)
    compiled = [
        _compiled(whole, node, rows, forced.get(node), cast(AdditiveBackend, backend)) for node in whole.graph.nodes
    ]
    steps: list[Step] = [step for _, step in compiled]

    encrypted = dict(zip(interface.encrypted, graph.inputs, strict=False))
    sent, received = (rows * sum(node.features for node in nodes) for nodes in (encrypted.values(), graph.outputs))
    client_seconds = backend.seconds(Counts(encryptions=sent, decryptions=received), 0)
    each = backend.ciphertext_size(0, fresh=False)
    schedule = Schedule(rows, steps, client_seconds, sent * each, received * each)
    wanted = {
        key: InputSpec(interface.encrypted[key], allowed[node], whole.units[node], None, quantized)
        for (key, node), quantized in zip(encrypted.items(), real, strict=False)
    }
    # The server's time would tell a client how well the weights compress.
    packing = PackingSpec(1, client_seconds / rows, 0, {key: Tiling(1, 1, x.features) for key, x in encrypted.items()})
    return AdditiveExecutor(
        interface,
        Spec(backend.name, parameters, KeyRequest(), None, interface.signature, wanted, (packing,)),
        AdditivePlan(backend.name, parameters, [schedule], 0, backend.key_size(KeyRequest()), quantization),
        plain_ranges=ranges[len(encrypted) :],
        plain_dtypes={key: captured.example[key].dtype for key in interface.signature.plain},
        whole=whole,
        layers=[layer for layer, _ in compiled],
        rounds_plain_inputs=rounds,
    )


def _require_affine(graph: Graph, scheme: str) -> None:
    for node in (node for node in graph.nodes if not isinstance(node, Linear | Sum)):
        if not isinstance(node, Product | MatMul):
            cause, remedy = "has no activation or other non-linear function", "use scheme='ckks'"
        elif any(isinstance(source, PlainInput) for source in node.sources):
            cause, remedy = "compiles its factors at conversion", "make the plain input a constant of the model"
        else:
            cause, remedy = "cannot square an encrypted tensor or multiply two", "use scheme='ckks' or 'bfv'"
        raise HemmError(
            f"{node.names[0]}: scheme={scheme!r} only adds ciphertexts, so it {cause}. Leave this to the client, as "
            f"hemm.hybrid does, or {remedy}."
        )


def _parameters(options: Options, value_bits: int) -> AdditiveParameters:
    if options.scheme == PaillierParameters.scheme:
        return PaillierParameters(value_bits=value_bits, key_bits=PAILLIER_BITS[options.security])
    if (options.security or 0) > 128:
        raise HemmError(f"Both curves give 128-bit security. For security={options.security}, use scheme='paillier'.")
    return ElGamalParameters(value_bits=value_bits, curve=options.curve or CURVES[0])


def _compiled(
    whole: WholeGraph, node: Node, rows: int, forced: str | None, backend: AdditiveBackend
) -> tuple[Layer, AdditiveStep]:
    assert isinstance(node, Linear | Sum)
    weights, groups = as_map(node)
    try:
        algorithm = choose_additive(WholeMap(weights, rows * len(groups)), forced)
    except NotApplicable as error:
        raise error.at(node.names[0]) from None
    operations, reach = algorithm.runs * algorithm.circuit.operations, whole.reaches[node] * whole.units[node]
    return Layer(algorithm.circuit, groups, node.bias), AdditiveStep(
        name=node.names[0],
        folded=node.names[1:],
        shape=(node.sources[0].features, node.features),
        algorithm=algorithm.name if isinstance(node, Linear) else None,
        degree=None,
        layout=str(Tiling(1, 1, node.features)),
        levels=(0, 0),
        counts=algorithm.work.total,
        seconds=backend.seconds(Counts(additions=operations)),
        range=Interval(-reach, reach).widened(0),
        proved=True,
        variant=algorithm.variant,
        operations=operations,
    )
