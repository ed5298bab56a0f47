import importlib.util

import pytest
import torch

needs_paillier = pytest.mark.skipif(not importlib.util.find_spec("phe"), reason="the paillier extra is not installed")

every_scheme = pytest.mark.parametrize(
    "scheme",
    [
        pytest.param({"scheme": "elgamal"}, id="ristretto255"),
        pytest.param({"scheme": "elgamal", "curve": "p256"}, id="p256"),
        pytest.param({"scheme": "paillier"}, id="paillier", marks=needs_paillier),
    ],
)


def integers(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape)


def round_trip(model, client, *inputs):
    return client.decrypt(model(client.encrypt(*inputs)))
