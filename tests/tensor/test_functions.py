"""Every supported torch function, eagerly and through `convert`, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

import hemm_torch as hemm
from tests.support import assert_converts, assert_matches, general_client

_random = torch.Generator().manual_seed(1)
W, V, STACK, FULL = (torch.randn(shape, generator=_random) for shape in [(5, 6), (2, 4), (3, 5, 2), (3, 4, 5)])


def in_place(x):
    y = x.clone()
    y += 1
    y.mul_(2)
    y -= x
    y /= 4
    return y


def accumulate(x):
    total = torch.zeros(3, 4, 5)
    total += x
    return total


UNARY = {
    "scalars": lambda x: 2 - (x * 0.3 + 1) / 7,
    "negation": lambda x: -x,
    "constants": lambda x: x * W[:, 0] - V[0, :, None],
    "constant on the left": lambda x: FULL - FULL * x,
    "constant that widens": lambda x: x[:, :1] + FULL,
    "alpha": lambda x: torch.add(FULL, x, alpha=3) + torch.sub(x, x.flip(-1), alpha=0.5),
    "powers": lambda x: x**3 + x.square() + x**1 + x**0,
    "fifth power": lambda x: x.pow(5),
    "reshape": lambda x: x.reshape(x.size(0), -1).view(-1, 2, 10).flatten(1),
    "permute": lambda x: x.permute(2, 0, 1).contiguous().view(5, -1),
    "transposed sum": lambda x: x[0, :, :4] + x[0, :, :4].T,
    "indexing": lambda x: x[1:, ::2, [0, 4, 4]],
    "one element": lambda x: x[2, 3, 4] * 3,
    "boolean mask": lambda x: x[FULL > 0],
    "chunks": lambda x: x.chunk(2, 1)[0] * x.chunk(2, 1)[1],
    "iteration": lambda x: sum(x),
    "sum": lambda x: x.sum(),
    "sum of rows": lambda x: x.sum(0),
    "sum kept": lambda x: torch.sum(x, dim=(1, -1), keepdim=True),
    "sum of a scalar": lambda x: x[0, 0, 0].sum(),
    "mean": lambda x: x - x.mean(-1, keepdim=True),
    "mean of rows": lambda x: x - x.mean(0),
    "cat": lambda x: torch.cat([x, x * x, FULL], dim=1),
    "cat of rows": lambda x: torch.cat([x, x[:1]]),
    "stack": lambda x: torch.stack([x, -x], dim=-1),
    "pad": lambda x: F.pad(x, (1, 2, -1, 0), value=0.5),
    "pad by reflection": lambda x: F.pad(x, (2, 1), mode="reflect"),
    "masked fill": lambda x: x.masked_fill(FULL[0] > 0, 2.0),
    "times weights": lambda x: x @ W,
    "weights times": lambda x: V @ x,
    "times a vector": lambda x: x @ W[:, 0],
    "a vector times": lambda x: V[0] @ x,
    "times a stack": lambda x: x @ STACK,
    "broadcast over a stack": lambda x: x[0] @ STACK,
    "contracts the rows": lambda x: V[:, :3] @ x[:, 0],
    "linear": lambda x: F.linear(x, W.T, W[0]),
    "addmm": lambda x: torch.addmm(W[0], x[0], W, alpha=2),
    "times itself": lambda x: x @ x.mT,
    "long inner product": lambda x: x.flatten() @ x.flatten(),
    "outer": lambda x: torch.outer(x[0, 0], x[1, 1]),
    "double": lambda x: x.double() * 2,
    "in place": in_place,
    "into a plain tensor": accumulate,
}


@pytest.mark.parametrize("name", UNARY)
def test_eager(name, backend_name):
    client, x = general_client(backend_name), torch.randn(3, 4, 5)
    assert_matches(client.decrypt(UNARY[name](client.encrypt(x))), UNARY[name](x), 1e-4)


@pytest.mark.parametrize("name", UNARY)
def test_converted(name):
    assert_converts(UNARY[name], torch.randn(3, 4, 5))


def test_numpy_operands():
    client, x, array = general_client(), torch.randn(3), np.arange(3, dtype=np.float32)
    assert_matches(client.decrypt(array + client.encrypt(x) * array), torch.tensor(array) * (1 + x))


@given(array_shapes(min_dims=0, max_dims=4, max_side=9) | st.sampled_from([(513,), (600, 2), (3, 700)]))
def test_any_shape_decrypts_and_sums(shape):
    client, x = general_client(), torch.randn(shape)
    encrypted = client.encrypt(x)
    assert encrypted.shape == x.shape
    assert_matches(client.decrypt(encrypted), x, 1e-6)
    assert client.decrypt((encrypted + 1).mean()).item() == pytest.approx(x.mean().item() + 1, abs=1e-4)


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=7), st.sampled_from([torch.add, torch.mul]))
def test_broadcasting(shapes, operator):
    client = general_client()
    x, y = map(torch.randn, shapes.input_shapes)
    for pair in [client.encrypt(x, y), (client.encrypt(x), y), (x, client.encrypt(y))]:
        assert_matches(client.decrypt(operator(*pair)), operator(x, y), 1e-4)
    assert_converts(operator, x, y)


@given(mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=5))
def test_matmul_shapes(shapes):
    client = general_client()
    x, y = map(torch.randn, shapes.input_shapes)
    for pair in [client.encrypt(x, y), (client.encrypt(x), y), (x, client.encrypt(y))]:
        assert_matches(client.decrypt(torch.matmul(*pair)), x @ y, 1e-4)
    assert_converts(torch.matmul, x, y)


def test_a_view_of_a_changed_tensor_is_refused():
    client = general_client()
    x = client.encrypt(torch.ones(2, 2))
    kept = x.clone()
    x[0].add_(1)
    with pytest.raises(hemm.HemmError, match="changed in place"):
        client.decrypt(x)
    assert_matches(client.decrypt(kept), torch.ones(2, 2))


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda x: x + torch.ones(7), "add"),
        (lambda x: x @ torch.ones(7), r"\(2, 3\) and \(7,\)"),
        (lambda x: x.reshape(4), "reshape"),
        (lambda x: x[5], "out of bounds"),
        (lambda x: x / 0, "inf"),
        (lambda x: 1 / x, "reciprocal runs as a polynomial"),
        (lambda x: x**x, "one constant exponent"),
        (lambda x: x + "one", "str"),
        (lambda x: x.to(torch.long), "int64"),
        (lambda x: x.tan(), "tan is not supported"),
        (lambda x: torch.add(x, x, out=torch.empty(2, 3)), "takes no out"),
        (lambda x: torch.zeros(2, 3).add_(x), "plain tensor"),
    ],
)
def test_misuse_names_its_cause(misuse, cause):
    with pytest.raises(hemm.HemmError, match=cause):
        misuse(general_client().encrypt(torch.ones(2, 3)))
