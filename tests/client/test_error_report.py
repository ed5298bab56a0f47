"""The report of error by layer."""

import pickle

import pytest
import torch
from torch import nn

import hemm_torch as hemm
from tests.support import small


def relative(actual, expected):
    return float(((actual - expected).abs().max() / expected.abs().max()).detach())


@pytest.fixture(scope="module")
def converted():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 5), nn.Softmax(-1)).double()
    x = torch.randn(100, 6, dtype=torch.float64)
    return net, x, *small(net, x[:4], calibration=x)


def test_rows_agree_with_the_layers_themselves(converted):
    net, x, model, client = converted
    report = hemm.error_report(pickle.loads(pickle.dumps(model)), client, x[:20])
    assert [layer.name for layer in report.layers] == list("01234")
    assert [line.split()[0] for line in str(report).splitlines()] == ["layer", *"01234"]
    for end, layer in enumerate(report.layers, 1):
        expected, approximated = net[:end](x[:20]), model.network[:end](x[:20])
        if layer.name == "3":  # the softmax has folded the centring of its scores into it
            expected, approximated = (y - y.mean(-1, keepdim=True) for y in (expected, approximated))
        assert layer.largest == pytest.approx(expected.abs().max().item())
        assert layer.approximation == pytest.approx(relative(approximated, expected), 0.06, 1e-12)
        assert 0 < layer.noise < 2**-10
        assert abs(layer.total - layer.approximation) <= layer.noise + 0.1 * layer.total
        assert layer.in_range
    assert report["0"].approximation == 0 < report["1"].approximation


def test_a_layer_that_leaves_its_range_is_marked():
    x = torch.randn(100, 16)
    model, client = small(nn.Sequential(nn.Tanh(), nn.LayerNorm(16)), x)
    report = hemm.error_report(model, client, x[:1] / 50)
    assert (report["0"].in_range, report["1"].in_range) == (True, False)
    assert report["1"].approximation > 0.1
    assert "outside its calibrated range" in str(report)


def test_several_inputs_and_a_product_of_two():
    def attend(q, k, keep):
        return (q @ k.mT).masked_fill(~keep, -1e9).softmax(-1)

    q, k, keep = torch.randn(12, 3, 2), torch.randn(12, 4, 2), torch.rand(12, 1, 4) < 0.7
    model, client = small(attend, {"q": q, "k": k, "keep": hemm.plain(keep)})
    report = hemm.error_report(model, client, q=q, k=k, keep=keep)
    assert report["matmul"].largest == pytest.approx((q @ k.mT).abs().max().item())
    assert report["softmax"].total == pytest.approx(relative(model(q, k, keep), attend(q, k, keep)), 0.06, 2**-10)


def test_refusals(converted):
    _, x, model, client = converted
    with pytest.raises(hemm.HemmError, match="then its client"):
        hemm.error_report(model, x, client)
    with pytest.raises(hemm.HemmError, match="not encrypted as this input"):
        hemm.error_report(model, small(nn.Linear(6, 1), x)[1], x)
    with pytest.raises(hemm.HemmError, match="which is encrypted"):
        hemm.error_report(model, client, client.encrypt(x))


def test_a_model_that_is_too_deep_gives_its_levels_by_layer():
    net = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(4, 4), nn.LayerNorm(4), nn.Softmax(-1))))
    with pytest.raises(hemm.HemmError, match="Levels by layer") as refusal:
        hemm.convert(net, torch.randn(20, 4), security=256)
    depth, listed = str(refusal.value).removeprefix("No parameters hold depth ").split("Levels by layer: ")
    levels = [item.split(": ") for item in listed.split(". ")[0].split(", ")]
    assert [name for name, _ in levels] == [str(position) for position in range(15)]
    assert sum(int(count) for _, count in levels) == int(depth.split()[0])
