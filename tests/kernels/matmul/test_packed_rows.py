"""The product of a few rows, with small requests and responses."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hemm_torch as hemm
from hemm_torch.deploy.files import from_bytes, to_bytes
from tests.support import assert_matches


def through_files(model, *inputs):
    model = from_bytes(to_bytes(model))
    client = hemm.Client(from_bytes(to_bytes(model.spec)), insecure=True)
    keys = from_bytes(to_bytes(client.public_keys))
    request = client.encrypt(*inputs)
    response = from_bytes(to_bytes(model(from_bytes(to_bytes(request), keys))), client)
    return client.decrypt(response), request, response


@given(
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from([1, 2, 3, 7, 33, 64, 300, 600]),
    st.sampled_from([1e3, 1e7, 1e12]),
    st.booleans(),
)
def test_any_shape_and_link_matches(features, outputs, rows, bandwidth, bias):
    torch.manual_seed(0)
    net, x = nn.Linear(features, outputs, bias), torch.randn(max(rows, 8), features)
    options = {"algorithm": "packed-rows", "bandwidth": bandwidth, "precision": 12, "security": None}
    model = hemm.convert(net, x[:2], calibration=x, **options)
    assert (through_files(model, x[:rows])[0] - net(x[:rows])).abs().max() < 2**-12 * net(x).abs().max()


@pytest.mark.parametrize("security", [128, 256])
@torch.no_grad()
def test_a_slow_link_gets_it_unasked_and_little_more_than_the_values_travel(security):
    net, x = nn.Linear(576, 960), torch.randn(64, 576)
    model = hemm.convert(net, x[:1], calibration=x, bandwidth=12.5e6, precision=13, security=security)
    assert model.plan.steps[0].algorithm == "packed-rows"
    for rows, most in ((1, 60_000), (64, 64 * 12_000)):
        result, request, response = through_files(model, x[:rows])
        assert (result - net(x[:rows])).abs().max() < 2**-13 * net(x).abs().max()
        assert request.nbytes + response.nbytes < most * (security // 128)
    (schedule,), (_, request, response) = model.plan.schedules, through_files(model, x[:1])
    assert (schedule.bytes_up, schedule.bytes_down) == pytest.approx((request.nbytes, response.nbytes), rel=0.02)


def test_a_slower_link_gets_a_smaller_request():
    net, x = nn.Linear(256, 256), torch.randn(1, 256)
    slow, fast = (hemm.convert(net, x, algorithm="packed-rows", bandwidth=x_).plan for x_ in (1e5, 1e10))
    assert slow.schedules[0].bytes_up < fast.schedules[0].bytes_up
    assert slow.steps[0].seconds > fast.steps[0].seconds


def test_plain_inputs_on_either_side_and_views_of_the_result():
    a, b, options = torch.randn(3, 20), torch.randn(20, 9), {"algorithm": "packed-rows", "security": None}
    for inputs in ((a, hemm.plain(b)), (hemm.plain(a), b)):
        model = hemm.convert(lambda a, b: 2 * (a @ b)[:, 1:5] + 1, inputs, batch_dim=None, **options)
        assert_matches(through_files(model, *inputs)[0], 2 * (a @ b)[:, 1:5] + 1)


@pytest.mark.parametrize(
    ("options", "message"), [({"rlwe_only": True}, "cut short"), ({"precision": 24}, "no parameters")]
)
def test_refusals(options, message):
    with pytest.raises(hemm.HemmError, match=message):
        hemm.convert(nn.Linear(64, 64), torch.randn(2, 64), algorithm="packed-rows", **options)
