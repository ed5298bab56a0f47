import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from tests.support import assert_converts, assert_matches


def products(model, name):
    return sum(step.counts["plain_multiplications"] for step in model.plan.steps if step.name == name)


class Tokens(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.up, self.down, self.read = nn.Linear(32, 64), nn.Linear(64, 32), read

    def forward(self, x):
        return self.read(x + self.down(self.up(x).square()))


@settings(max_examples=8)
@given(st.integers(2, 7), st.data())
def test_any_tokens_can_be_read(length, data):
    read = data.draw(st.lists(st.integers(0, length - 1), min_size=1, max_size=length))
    assert_converts(Tokens(lambda y: y[:, read] * y[:, :1]).eval(), torch.randn(2, length, 32))


def test_tokens_that_no_output_reads_cost_nothing():
    x = torch.randn(1, 64, 32)
    one, every = (assert_converts(Tokens(read).eval(), x) for read in (lambda y: y[:, 0], lambda y: y))
    assert products(one, "down") <= products(every, "down") / 4


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_the_gain_of_a_norm_before_a_layer_takes_no_level(norm):
    def converted(affine):
        torch.manual_seed(0)
        net, data = nn.Sequential(norm(16, elementwise_affine=affine), nn.Linear(16, 8)).eval(), torch.randn(300, 16)
        for parameter in net[0].parameters():
            parameter.data.uniform_(0.5, 1.5)
        model = hemm.convert(net, data[:1], calibration=data, security=None)
        client = hemm.Client(model.spec, insecure=True)
        assert_matches(client.decrypt(model(client.encrypt(data[:4]))), net(data[:4]), 0.02)
        return model

    assert sum(bool(step.algorithm) for step in converted(True).plan.steps) == sum(
        bool(step.algorithm) for step in converted(False).plan.steps
    )
