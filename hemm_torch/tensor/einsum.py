"""`einsum` and `baddbmm`, as views around the matrix product."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from hemm_torch.tensor.operand import Operand
from hemm_torch.tensor.table import implements


class _Term(NamedTuple):
    tensor: Any
    labels: list[str]

    def size(self, label: str) -> int:
        return int(self.tensor.shape[self.labels.index(label)])

    def ordered(self, labels: Sequence[str]) -> Any:
        return self.tensor.permute([self.labels.index(label) for label in labels]) if labels else self.tensor

    def summed_to(self, needed: Collection[str]) -> "_Term":
        dims = [dim for dim, label in enumerate(self.labels) if label not in needed]
        return _Term(self.tensor.sum(dims), [label for label in self.labels if label in needed]) if dims else self


@implements(torch.einsum)
def einsum(equation: str, *operands: Any) -> Any:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    # PyTorch finds every mistake in the equation and the shapes.
    torch.einsum(equation, *(torch.empty(x.shape, device="meta") for x in operands))
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [_term(x, subscripts) for x, subscripts in zip(operands, inputs.split(","), strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    wanted = _labels(output, max(sum(label.isdigit() for label in term.labels) for term in terms))

    # Constants meet each other first, as that costs no level.
    result, *rest = sorted(terms, key=lambda term: isinstance(term.tensor, Operand)) if len(terms) > 2 else terms
    while rest:
        other, *rest = rest
        result = _contract(result, other, {*wanted, *(label for term in rest for label in term.labels)})
    return result.summed_to(wanted).ordered(wanted)


@implements("baddbmm")
def baddbmm(input: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    product = batch1 @ batch2 if alpha == 1 else batch1 @ batch2 * alpha
    # With beta = 0, `input` is often uninitialized.
    return product if beta == 0 else product + (input if beta == 1 else input * beta)


def _labels(subscripts: str, elided: int) -> list[str]:
    """Returns a label for each dimension. Those of an ellipsis are numbered from the right, as they broadcast."""
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *map(str, range(elided if ellipsis else 0, 0, -1)), *after]


def _term(tensor: Any, subscripts: str) -> _Term:
    labels = _labels(subscripts, tensor.ndim - sum(map(str.isalpha, subscripts)))
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [dim for dim, label in enumerate(labels) if label == repeated[0]][:2]
        tensor = tensor.diagonal(0, first, second)
        labels = [label for dim, label in enumerate(labels) if dim not in (first, second)] + repeated[:1]
    return _Term(tensor, labels)


def _contract(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    a, b = _unbroadcast(a, b), _unbroadcast(b, a)
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))

    stack, length = list(map(a.size, batch)), math.prod(map(a.size, inner))
    left = a.ordered([*batch, *rows, *inner]).reshape(*stack, -1, length)
    right = b.ordered([*batch, *inner, *columns]).reshape(*stack, length, -1)
    product = left @ right if inner else left * right
    return _Term(product.reshape([*stack, *map(a.size, rows), *map(b.size, columns)]), [*batch, *rows, *columns])


def _unbroadcast(term: _Term, other: _Term) -> _Term:
    """Returns `term` without its dimensions of size 1 that are longer in `other`."""
    kept = [label for label in term.labels if not (label in other.labels and term.size(label) < other.size(label))]
    return _Term(term.tensor.reshape(list(map(term.size, kept))), kept)
