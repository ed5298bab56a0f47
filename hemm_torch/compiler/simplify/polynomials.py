"""Finds polynomials that are written out in sums and products, where one series is shallower.

%1 = multiply %0, %0    becomes    %1 = pointwise[polynomial] %0, in two levels and not three
%2 = multiply %1, %0
%3 = multiply %2, %0
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.polynomial import Polynomial

from hemm_torch.approx.activation import Activation
from hemm_torch.compiler.simplify.formulas import apply_formula
from hemm_torch.ir.graph import Graph, Node, Pointwise, Product, Sum

# Past this, the model's own order of operations is likely to be the more precise.
_MAX_DEGREE = 32


@dataclass(frozen=True)
class _Form:
    """A node as a polynomial in `base`, and the levels that it takes as written."""

    base: Node
    polynomial: Polynomial
    depth: int
    scalar: Node
    """The same formula on one feature. Unlike the expanded polynomial, it cancels no more than the model does."""


def gather_polynomials(graph: Graph) -> Graph:
    forms: dict[Node, _Form] = {}
    variable = Node((1,))

    def rewrite(_: Node, node: Node) -> Node:
        form = _form(node, [forms.get(x, _Form(x, Polynomial([0, 1]), 0, variable)) for x in node.sources])
        if form is None:
            return node
        degree = form.polynomial.degree()
        least_depth = (degree - 1).bit_length()
        if degree > 1 and form.depth > least_depth:
            function = partial(apply_formula, Graph((variable,), (form.scalar,)))
            activation = Activation("polynomial", function, degree=degree)
            node = Pointwise(node.shape, (form.base,), activation=activation, exact=True, names=node.names)
            form = replace(form, depth=least_depth)
        forms[node] = form
        return node

    return graph.rewritten(rewrite)


def _form(node: Node, sources: list[_Form]) -> _Form | None:
    if len({source.base for source in sources}) != 1:
        return None
    depths, scalars = [source.depth for source in sources], tuple(source.scalar for source in sources)
    depth = max(depths)
    scalar: Node
    if isinstance(node, Product) and len(sources) == 2:
        polynomial, depth, scalar = sources[0].polynomial * sources[1].polynomial, depth + 1, Product((1,), scalars)
    elif isinstance(node, Sum) and np.ptp(node.bias) == 0:
        terms = (factor * source.polynomial for factor, source in zip(node.factors, sources, strict=True))
        polynomial = sum(terms, Polynomial(node.bias[:1]))
        scalar = Sum((1,), scalars, factors=node.factors, bias=node.bias[:1])
        # The factor of one deepest term is free, as it moves into the unit; that of a second is not.
        depth += depth > 0 and depths.count(depth) > 1
    else:
        return None
    return _Form(sources[0].base, polynomial.trim(), depth, scalar) if polynomial.degree() <= _MAX_DEGREE else None
