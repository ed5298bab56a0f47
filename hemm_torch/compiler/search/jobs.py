"""Prices the nodes of a design for the placement of bootstraps. Those that repeat are priced once."""

import math
from collections.abc import Callable, Collection, Hashable
from functools import cache

import numpy as np

from hemm_torch.backends.protocol import Backend
from hemm_torch.compiler.layout.assignment import Assignment
from hemm_torch.compiler.levels.inside import InsideLayer
from hemm_torch.compiler.levels.placement import Inside, Job
from hemm_torch.compiler.schedule.slots import Design
from hemm_torch.core import Floats, Parameters, Work
from hemm_torch.ir.graph import Node
from hemm_torch.kernels.bootstrap.method import Bootstrapper
from hemm_torch.kernels.bootstrap.module import PlacedLayer
from hemm_torch.kernels.bootstrap.native import NativeBootstrapper
from hemm_torch.kernels.cost import CostModel, program_seconds


class Jobs:
    def __init__(self, backend: Callable[[Parameters], Backend]) -> None:
        self._backend = backend
        self._works: dict[tuple[Assignment, Node], Work] = {}
        self._distinct_works: dict[Hashable, Work] = {}
        self._seconds: dict[Hashable, Floats] = {}
        self._seconds_inside: dict[Hashable, float] = {}
        self._placed: dict[tuple[Assignment, Node], PlacedLayer | None] = {}

    def of(self, design: Design, bootstrapper: Bootstrapper, kept_out: Collection[Node]) -> list[Job]:
        """Returns a job for each node. Some have a way to run inside their bootstrap, unless they are `kept_out`."""
        problem, guards, parameters, jobs = design.problem, design.guards, bootstrapper.parameters, []
        positions = {node: position for position, node in enumerate(problem.graph.nodes)}
        for_period = cache(bootstrapper.for_period)
        for node in problem.graph.nodes:
            period, tiles, way = design.period(node), design.assignment.layouts[node].tiles, None
            own = for_period(min(period, parameters.period))
            entry = max(own.entry_level(design.bound(node)), guards.least_entry_level(node))
            refreshing = own.seconds(tiles) if period <= parameters.period else math.inf
            layer = None if node in kept_out else problem.inside.get(node)
            if layer and (found := self._inside(design, layer, bootstrapper)):
                way = Inside(tuple(map(positions.get, layer.sources)), *found)
            sources, least = tuple(map(positions.get, node.sources)), guards.least_level(node, bootstraps=True)
            seconds = self._seconds_by_level(design, node, bootstrapper)
            jobs.append(Job(sources, design.scaling.needs[node], seconds, entry, refreshing, least, way))
        return jobs

    def _seconds_by_level(self, design: Design, node: Node, bootstrapper: Bootstrapper) -> Floats:
        backend, need = self._backend(bootstrapper.parameters), max(design.scaling.needs[node])
        if (work := self._works.get((design.assignment, node))) is None:
            work = design.work(node, backend)
            contents = frozenset(work.counts.items()), work.seconds
            work = self._works[design.assignment, node] = self._distinct_works.setdefault(contents, work)
        if (key := (bootstrapper, id(work), need)) not in self._seconds:
            starts = range(need, bootstrapper.parameters.exit_level + 1)
            self._seconds[key] = np.array([CostModel(backend, start, cached=False).seconds(work) for start in starts])
        return self._seconds[key]

    def _inside(
        self, design: Design, own: InsideLayer, bootstrapper: Bootstrapper
    ) -> tuple[tuple[int, ...], float] | None:
        """Returns the levels that the sources need and the time, if the layer can run inside these bootstraps."""
        if not (isinstance(bootstrapper, NativeBootstrapper) and bootstrapper.takes_products):
            return None
        if (design.assignment, own.layer) not in self._placed:
            is_usual = own.layer not in design.assignment.windows
            self._placed[design.assignment, own.layer] = PlacedLayer.of(design.layer_inside(own)) if is_usual else None
        placed = self._placed[design.assignment, own.layer]
        if not (placed and placed.rank(bootstrapper.parameters)):
            return None
        levels, sizes = design.entry_levels(own, bootstrapper), (placed.source.size, placed.target.size)
        if (key := (bootstrapper, levels, placed.source.lanes, sizes)) not in self._seconds_inside:
            program = design.program_inside(own, bootstrapper)
            self._seconds_inside[key] = program_seconds(program, self._backend(bootstrapper.parameters))
        return levels, self._seconds_inside[key]
