"""What the tests of the public API share."""

from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves

import hemm_torch as hemm
from hemm_torch.backends.coefficients.backend import CoefficientParameters
from hemm_torch.backends.registry import backend_type
from hemm_torch.compiler.search import coefficients, leveled
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientKernel
from hemm_torch.kernels.matmul.registry import registered


def _has_openfhe():
    try:
        backend_type("openfhe")
    except hemm.HemmError:
        return False
    return True


HAS_OPENFHE = _has_openfhe()
REAL_BACKENDS = ["native", "tenseal", "openfhe"] if HAS_OPENFHE else ["native", "tenseal"]
needs_openfhe = pytest.mark.skipif(not HAS_OPENFHE, reason="OpenFHE cannot be imported; `make test-openfhe` runs this")


@cache
def general_client(backend="native", depth=4, bound=1000.0):
    """General keys on the small test ring, which has 512 slots."""
    return hemm.Client(depth=depth, bound=bound, backend=backend, security=None, insecure=True)


def small(net, example, **options):
    """A model and its client on the small test ring."""
    model = hemm.convert(net, example, security=None, **options)
    return model, hemm.Client(model.spec, insecure=True)


def assert_matches(actual, expected, tolerance=2**-10):
    """Equal in structure, shape and dtype, and in value within `tolerance` of the largest."""
    assert type(actual) is type(expected)
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(
            got, wanted.detach(), rtol=0, atol=tolerance * (wanted.double().abs().max().item() or 1)
        )


def assert_converts(net, *inputs, tolerance=2**-10, **options):
    """Converts `net` on `inputs`, runs it encrypted, and compares with PyTorch."""
    model, client = small(net, inputs, **options)
    assert_matches(client.decrypt(model(*client.encrypt(*inputs))), net(*(x.clone() for x in inputs)), tolerance)
    return model


ALGORITHMS = ["blas", *(name for name in registered(CoefficientKernel) if name.startswith("blas"))]
"""Those of the BLAS paper, which run in coefficients."""


def in_coefficients(spec):
    return isinstance(spec.parameters, CoefficientParameters)


def allow_coefficients_at_any_size(monkeypatch):
    """A forced `blas` then runs on coefficients however small the product is."""
    monkeypatch.setattr(coefficients, "LEAST_TERMS", 0)
    monkeypatch.setattr(leveled, "_SECONDS_FOR_A_TERM", (1, 1))
