from dataclasses import replace

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.kernels.matmul.additive.kernel import CircuitKernel
from hemm_torch.kernels.matmul.registry import registered
from tests.additive_support import every_scheme, integers, needs_paillier, round_trip
from tests.support import general_client, small

X = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.mark.parametrize("scheme", ["elgamal", "paillier"])
@pytest.mark.parametrize(
    ("net", "example", "reason"),
    [
        (lambda x: x * x, X, "mul: .*cannot square"),
        (lambda x: x**2, X, "pow: .*cannot square"),
        (nn.Sequential(nn.Linear(4, 4), nn.GELU()), X, "1: .*no activation.*hybrid"),
        (nn.Softmax(1), X, "no activation"),
        (torch.matmul, (X, X.T), "matmul: .*multiply two"),
        (torch.matmul, (X, hemm.plain(X.T)), "make the plain input a constant"),
    ],
)
def test_what_is_not_linear(scheme, net, example, reason):
    with pytest.raises(hemm.HemmError, match=reason):
        hemm.convert(net, example, scheme=scheme)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"encrypt_weights": True}, "weights in the clear"),
        ({"curve": "p384"}, "no curve 'p384'.*p256"),
        ({"curve": "p256", "scheme": "paillier"}, "has no curve"),
        ({"bits": 8, "scheme": "ckks"}, "does not quantize"),
        ({"bits": 1}, "from 2 to 24"),
        ({"bits": 8.0}, "from 2 to 24"),
        ({"security": 192}, "use scheme='paillier'"),
        ({"backend": "tenseal"}, r"does not serve.*\['native'"),
        ({"tolerance": 1e-9}, r"\d+ bits are the most that suit"),
        ({"algorithm": "bicyclic"}, "'bicyclic' algorithm does not apply.*These do.*'cussen'"),
    ],
)
def test_options(options, reason):
    with pytest.raises(hemm.HemmError, match=reason):
        hemm.convert(nn.Linear(4, 2), X, **{"scheme": "elgamal", **options})


@pytest.mark.parametrize("name", registered(CircuitKernel))
def test_the_algorithms_object_to_other_schemes(name):
    x = general_client().encrypt(X)
    for attempt in (
        lambda: small(nn.Linear(4, 2), X, algorithm=name),
        lambda: small(torch.matmul, (X, X.T), algorithm=name),
        lambda: hemm.matmul(x, X.T, algorithm=name),
        lambda: hemm.matmul(x, x.T, algorithm=name),
    ):
        with pytest.raises(hemm.HemmError, match=r"does not apply: .*scheme='elgamal' or 'paillier'"):
            attempt()


def test_a_result_too_large_to_decrypt_names_the_width_that_fits():
    net = nn.Linear(4, 2)
    with pytest.raises(hemm.HemmError, match=r"decrypts at most 40\. bits=20 or fewer would fit"):
        hemm.convert(net, X, scheme="elgamal", bits=21)
    assert hemm.convert(net, X, scheme="elgamal", bits=20).plan.parameters.value_bits <= 40

    weight, x = torch.full((4, 1), 2**20 - 1), torch.tensor([[0, 0, 0, 2**20]])
    with pytest.raises(hemm.HemmError, match=r"2 bit\(s\) shorter, or inputs of 18 bits in place of 21"):
        hemm.convert(lambda x: x @ weight, x, scheme="elgamal", margin=0)


@needs_paillier
def test_paillier_holds_larger_results():
    weight, x = integers(4, 2, bits=24), integers(2, 4, bits=24)
    assert torch.equal(round_trip(*small(lambda x: x @ weight, x, scheme="paillier"), x), x @ weight)


def test_inputs_that_the_plan_does_not_cover():
    model, client = small(lambda x: 2 * x, torch.tensor([[0.0, 9.0]]), scheme="elgamal")
    with pytest.raises(hemm.HemmError, match="computes on whole numbers"):
        client.encrypt(torch.tensor([[0.5, 1.0]]))
    with pytest.raises(hemm.HemmError, match="outside the allowed range"):
        client.encrypt(torch.tensor([[0.0, 99.0]]))
    result = model(client.encrypt(torch.ones(1, 2)))
    with pytest.raises(hemm.HemmError, match="Put the operation in the model"):
        result + result
    with pytest.raises(hemm.HemmError, match=r"model\.plan\.quantization"):
        hemm.error_report(model, client, torch.ones(1, 2))


@every_scheme
def test_a_client_checks_the_spec_itself(scheme):
    spec = hemm.convert(nn.Linear(4, 2), X, **scheme).spec
    with pytest.raises(hemm.HemmError, match="below 192-bit security"):
        hemm.Client(spec, security=192)
    weak = {"curve": "p192"} if scheme["scheme"] == "elgamal" else {"key_bits": 2048}
    for change, reason in ((weak, "below 128-bit security"), ({"value_bits": 60}, "decrypts up to")):
        with pytest.raises(hemm.HemmError, match=reason):
            hemm.Client(replace(spec, parameters=replace(spec.parameters, **change)))
