"""Comparisons and rankings are exact from the gap that the plan states, and right or flagged within it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from hemm_torch.approx.step import SURE, CompositeStep, Decision
from tests.support import assert_converts, small

FUNCTIONS = {
    "greater": lambda x: x > 0.5,
    "at-most": lambda x: x[:, :1] <= x[:, 1:],
    "sign": torch.sign,
    "where": lambda x: torch.where(x[:, 0] > x[:, 1], x[:, 2], -x[:, 3]),
    "logic": lambda x: (x[:, 0] > 0) & ~(x[:, 1] > 0) | (x[:, 2] < -1),
    "any": lambda x: (x > 1).any(1),
    "count": lambda x: (x > 0).sum(1) == 2,
    "threshold": nn.Threshold(0.3, -2.0),
    "hardshrink": nn.Hardshrink(),
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: torch.argmin(x.reshape(-1, 2, 2), -1, keepdim=True),
    "topk": lambda x: x.topk(2),
    "sort": lambda x: x.sort(1),
    "positions-of-max": lambda x: x.max(1).indices,
}


def apart(rows=16, columns=4):
    """No two values of a row, and no value and a threshold above, lie within 0.1."""
    grid = torch.tensor([-1.7, -1.2, -0.8, -0.2, 0.15, 0.7, 1.3, 1.9])
    return torch.stack([grid[torch.randperm(len(grid))[:columns]] for _ in range(rows)])


def gap_of(model):
    return max(step.gap or 0 for step in model.plan.steps)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_that_lie_apart_are_decided_exactly(name):
    model = assert_converts(FUNCTIONS[name], apart(), tolerance=2**-9)
    assert 0 < gap_of(model) < 0.01
    assert f"{gap_of(model):g}" in str(model.plan)


@pytest.mark.parametrize("name", ["greater", "argmax", "topk"])
def test_rows_within_the_gap_are_right_or_flagged(name):
    def function(x):
        result = FUNCTIONS[name](x)
        return (result[1] if name == "topk" else result).float()

    x = apart(32)
    model, client = small(function, x)
    leads = gap_of(model) * torch.linspace(-1.5, 1.5, 25)
    x[:25] = (
        torch.tensor([0.5, 0.5, -0.8, -1.2])
        + F.pad(leads[:, None], (0, 3))
        + (name == "greater") * torch.tensor([0, 0.2, 0, 0])
    )
    for result in (client.decrypt(model(client.encrypt(x)), out_of_range="nan"), model.emulate(x, out_of_range="nan")):
        flagged = result.reshape(32, -1).isnan().any(1)
        assert flagged[12]
        assert not flagged[torch.cat([leads.abs() >= gap_of(model), torch.ones(7, dtype=torch.bool)])].any()
        torch.testing.assert_close(result[~flagged], function(x)[~flagged], rtol=0, atol=0.02)


def test_three_equal_values_are_flagged_and_close_losers_are_not():
    model, client = small(lambda x: x.argmax(1), apart())
    x = torch.tensor([[0.2, 0.2, 1.0, 0.2], [1.0, 0.2, 1.0, 1.0]])
    for run in (lambda: client.decrypt(model(client.encrypt(x))), lambda: model.emulate(x)):
        with pytest.raises(hemm.OutOfRange, match="too close to tell") as error:
            run()
        assert (error.value.rows, error.value.layer) == ([1], "argmax")


def test_a_classifier_returns_only_its_class():
    net, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(200, 4)
    model, client = small(lambda x: net(x).argmax(1), x[:8], calibration=x)
    best = net(x).topk(2).values
    clear = x[best[:, 0] - best[:, 1] >= gap_of(model)][:32]
    response = model(client.encrypt(clear))
    assert (len(clear), response.store.features) == (32, 1)
    assert client.decrypt(response).equal(net(clear).argmax(1))


def test_the_positions_of_a_maximum_cost_nothing_unless_they_are_used():
    for function in (lambda x: x.max(dim=1)[0], lambda x: torch.min(x, 1).values):
        assert gap_of(assert_converts(function, torch.randn(12, 3), tolerance=0.011)) == 0


def test_functions_without_a_jump_flag_nothing():
    for function in (nn.Softshrink(), nn.Threshold(0.5, 0.5)):
        assert gap_of(assert_converts(function, torch.randn(12, 3), tolerance=0.011)) == 0


def test_the_client_compares_its_own_whole_numbers():
    model = assert_converts(lambda x, ids: x * (ids != 3), torch.randn(12, 4), torch.randint(5, (12, 4)))
    assert model.plan.parameters.depth == 1


def test_real_numbers_are_never_equal():
    with pytest.raises(hemm.HemmError, match="equality"):
        hemm.convert(lambda x: x == 0.5, torch.randn(12, 3))


@settings(max_examples=15)
@given(st.floats(-14, -0.5))
def test_a_chain_resolves_every_input_outside_its_gap(bits):
    x = torch.cat([torch.logspace(bits, 0, 2000, 2, dtype=torch.float64), torch.linspace(2**bits, 1, 2000).double()])
    for stage in CompositeStep(Decision(2**bits), 1.0).signs:
        x = stage(x)
    assert SURE <= x.min() <= x.max() <= 1
