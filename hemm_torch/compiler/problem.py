"""What the passes on the tensor IR hand to the planner."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from hemm_torch.approx.series import Series
from hemm_torch.backends.protocol import Backend
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.compiler.layout.assignment import LayoutContext
from hemm_torch.compiler.levels.inside import InsideLayer, inside_layers
from hemm_torch.compiler.levels.scaling import LevelCost, Scaling
from hemm_torch.compiler.options import Options
from hemm_torch.core import Floats, HemmError, Indices
from hemm_torch.ir.graph import Graph, Linear, MatMul, Node, PlainInput
from hemm_torch.kernels.cost import USUAL_BANDWIDTH, CostModel
from hemm_torch.kernels.matmul.grids import ProductAlgorithm
from hemm_torch.kernels.matmul.operands import Side
from hemm_torch.kernels.matmul.registry import registered


@dataclass(frozen=True, eq=False)
class PlanningProblem:
    graph: Graph
    ranges: Ranges
    series: Mapping[Node, Series]
    """The polynomial of each pointwise node."""
    reaches: Mapping[Node, float]
    """The polynomials whose range must be checked, each with how many radii from its centre it may be trusted."""
    shown: Mapping[Node, Indices]
    """The features of each output that the model returns."""
    inputs: list[Floats]
    """The calibration, as `(rows, features)` for each input of the graph."""
    largest: list[float]
    """The largest calibrated value of each output, which precision and tolerance are relative to."""
    rows: list[int]
    """The numbers of rows to tune for."""
    batched: bool
    options: Options

    @cached_property
    def forced(self) -> dict[Node, str]:
        """The algorithms that the option forces, and then those that `hemm.matmul` asked for within the model."""
        products, algorithm = [x for x in self.graph.nodes if isinstance(x, Linear | MatMul)], self.options.algorithm
        forced: dict[Node, str] = {}
        if isinstance(algorithm, str):
            # Layouts of an algorithm's own are for real matrices, and not for maps that only move or sum values.
            on_all = algorithm not in registered(ProductAlgorithm)
            forced = {
                node: algorithm for node in products if on_all or isinstance(node, MatMul) or node.weights.is_layer
            }
        elif algorithm is not None:
            known = list(dict.fromkeys(name for node in products for name in node.names))
            if unknown := [name for name in algorithm if name not in known]:
                raise HemmError(
                    f"algorithm names the layers {unknown}, which are not matrix products of this model. "
                    f"These are: {known}."
                )
            forced = {node: algorithm[name] for node in products for name in reversed(node.names) if name in algorithm}
        return forced | {node: node.algorithm for node in products if node.algorithm}

    @cached_property
    def inside(self) -> dict[Node, InsideLayer]:
        """The layers that could run inside a bootstrap, by the node that would be bootstrapped."""
        return {} if self.options.encrypt_weights else inside_layers(self.graph, self.ranges, self.forced)

    @cached_property
    def clear_inputs(self) -> set[Node]:
        """The plain inputs that a matrix product reads, which stay unencrypted."""
        products = (node for node in self.graph.nodes if isinstance(node, MatMul))
        return {source for node in products for source in node.sources if isinstance(source, PlainInput)}

    @cached_property
    def scaling(self) -> Callable[..., Scaling]:
        """Returns the units and depths for some level costs and spare levels. Equal arguments share the result."""
        # A product under an additive scheme takes no level.
        free = {node: LevelCost((0,)) for node in self.graph.nodes if self.options.additive}
        ranges = None if self.options.exact else self.ranges
        return cache(lambda costs, spare=0: Scaling(self.graph, ranges, self.series, free | dict(costs), spare))

    @cached_property
    def averaged(self) -> set[Node]:
        """The nodes that only dense layers read, where an error in one feature counts like small ones in all."""
        others = (x for x in self.graph.nodes if not (isinstance(x, Linear) and x.weights.is_dense))
        return set(self.graph.nodes) - {*self.graph.outputs, *(source for x in others for source in x.sources)}

    def layout_context(self, cost: Callable[[Node], CostModel], slots: int) -> LayoutContext:
        weights = Side.ENCRYPTED_WEIGHTS if self.options.encrypt_weights else Side.WEIGHTS
        return LayoutContext(self.graph, cost, slots, self.forced, weights, self.rows[0])

    def cost_model(self, backend: Backend, level: int) -> CostModel:
        return CostModel(backend, level, bandwidth=self.options.bandwidth or USUAL_BANDWIDTH)
