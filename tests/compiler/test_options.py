"""What `bandwidth`, `max_key_bytes`, `memory_bytes` and `progress` change, and what they leave alone."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.core import progress
from hemm_torch.deploy.files import to_bytes
from tests.support import assert_converts


def traffic(plan, rows):
    schedule = plan.schedules[0]
    return -(-rows // schedule.lanes) * (schedule.bytes_up + schedule.bytes_down)


def test_a_slow_link_gets_less_traffic():
    example = torch.randn(20, 20), torch.randn(20, 20)
    fast, slow = (assert_converts(torch.matmul, *example, bandwidth=rate).plan for rate in (1e12, 1e3))
    assert traffic(slow, 1) < traffic(fast, 1)


def test_the_keys_keep_to_their_cap():
    layer, x = nn.Linear(200, 200), torch.randn(1, 200)
    usual = hemm.convert(layer, x, security=None).plan.key_bytes
    capped = assert_converts(layer, x, max_key_bytes=0.6 * usual)
    assert len(to_bytes(hemm.Client(capped.spec, insecure=True).public_keys)) <= 0.62 * usual
    with pytest.raises(hemm.HemmError, match=r"smallest public keys .* past max_key_bytes=100\b"):
        hemm.convert(layer, x, security=None, max_key_bytes=100)


@pytest.mark.parametrize("name", ["bandwidth", "max_key_bytes"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), "1 GB"])
def test_a_limit_must_be_a_positive_number(name, value):
    with pytest.raises(hemm.HemmError, match=name):
        hemm.convert(nn.Linear(2, 2), torch.randn(1, 2), **{name: value})


def test_a_fingerprint_depends_neither_on_memory_nor_on_predicted_seconds():
    layer, x = nn.Linear(300, 300), torch.randn(1, 300)
    roomy = hemm.convert(layer, x, security=None, memory_bytes=1e12)
    tight = hemm.convert(layer, x, security=None, memory_bytes=roomy.plan.peak_bytes - 2**20)
    assert tight.plan.steps[0].seconds > roomy.plan.steps[0].seconds
    slower = replace(roomy.spec, packings=tuple(replace(x, seconds=x.seconds + 1) for x in roomy.spec.packings))
    assert roomy.spec.fingerprint == tight.spec.fingerprint == slower.fingerprint


@pytest.mark.parametrize(("option", "is_shown"), [(True, True), (None, False), (False, False)])
def test_progress_names_the_stages(option, is_shown, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "TICK_SECONDS", 1e-5)
    hemm.convert(nn.Linear(2, 2), torch.randn(1, 2), security=None, progress=option)
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("Tracing", "Calibrating", "Planning", " left")) if is_shown else not shown
