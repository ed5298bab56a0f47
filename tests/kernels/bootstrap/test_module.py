"""Layers inside a bootstrap, which these tests make cheap enough for the planner to choose."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from hemm_torch.compiler.parameters.ckks import CkksChooser
from hemm_torch.compiler.search.jobs import Jobs
from tests.support import assert_matches


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(x).square())


def converted(width, hidden, rows, blocks=3, **options):
    torch.manual_seed(width)
    net = nn.Sequential(*(Block(width, hidden) for _ in range(blocks))).eval()
    data, priced = torch.rand(300, width) * 2 - 1, Jobs._inside
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Jobs, "_inside", lambda *given: (found := priced(*given)) and (found[0], 1e-9))
        options = {"security": None, "bootstrap": True, "precision": 6, **options}
        return hemm.convert(net, data[:rows], calibration=data, **options), net, data


def inside(model):
    return [step.name for step in model.plan.steps if step.variant == "in a bootstrap"]


@settings(max_examples=5)
@given(st.integers(17, 40), st.integers(33, 90), st.sampled_from([8, 11, 16, 32]))
def test_layers_inside_bootstraps_match_pytorch(width, hidden, rows):
    model, net, data = converted(width, hidden, rows)
    client = hemm.Client(model.spec, insecure=True)
    assert {"1.up", "1.down"} <= set(inside(model))
    for count in (rows, 2 * rows + 1):
        assert_matches(client.decrypt(model(client.encrypt(data[:count]))), net(data[:count]), 2**-6)


def test_too_much_noise_keeps_only_the_widest_layers_out(monkeypatch):
    everything, excess = inside(converted(24, 70, 16, blocks=4)[0]), CkksChooser.excess_noise

    def noisier(self, parameters, design):
        return excess(self, parameters, design) + (sum(design.placement.inside) >= len(everything))

    monkeypatch.setattr(CkksChooser, "excess_noise", noisier)
    model, net, data = converted(24, 70, 16, blocks=4)
    assert len(everything) / 2 <= len(inside(model)) < len(everything)
    assert_matches(model.emulate(data), net(data), 2**-6)


def test_the_simulator_and_the_emulator_follow():
    model, net, data = converted(24, 70, 16, backend="simulate")
    client = hemm.Client(model.spec, insecure=True)
    assert inside(model)
    assert_matches(client.decrypt(model(client.encrypt(data[:16]))), net(data[:16]), 2**-6)
    assert_matches(model.emulate(data), net(data), 2**-10)


def test_their_keys_and_schedules_survive_files(tmp_path):
    model, net, data = converted(24, 70, 16)
    client = hemm.Client(model.spec, insecure=True)
    assert model.spec.keys.module_ranks
    for name, value in [("model", model), ("keys", client.public_keys), ("x", client.encrypt(data[:16]))]:
        hemm.save(value, tmp_path / name)
    result = hemm.load(tmp_path / "model")(hemm.load(tmp_path / "x", hemm.load(tmp_path / "keys")))
    assert_matches(client.decrypt(result), net(data[:16]), 2**-6)


def test_a_row_that_outgrows_a_layer_inside_is_flagged():
    model, net, data = converted(24, 70, 16)
    client, rows = hemm.Client(model.spec, insecure=True), data[:16].clone()
    rows[3] = 1.3 * net[0].up.weight[0].sign()
    result, expected = client.decrypt(model(client.encrypt(rows)), out_of_range="nan"), net(rows)
    right = (result - expected).abs().amax(1) < 2**-6 * expected.abs().max()
    assert (right | result.isnan().all(1)).all()
    assert right[4:].all()


def test_more_precision_keeps_the_layers_in_slots():
    model, net, data = converted(24, 70, 16, precision=16)
    client = hemm.Client(model.spec, insecure=True)
    assert not inside(model)
    assert_matches(client.decrypt(model(client.encrypt(data[:16]))), net(data[:16]), 2**-16)
