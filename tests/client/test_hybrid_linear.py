"""A hybrid's linear layers: rows of any size, shared requests, and a client without their weights."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import hemm_torch as hemm
from hemm_torch.deploy.files import from_bytes, to_bytes
from tests.client.test_hybrid import Calls
from tests.support import assert_matches, general_client

hybrid = partial(hemm.hybrid, security=None)


def three_readers(forward=lambda self, x: self.q(x) * self.k(x) + self.v(x)):
    return Calls(forward, q=nn.Linear(6, 5), k=nn.Linear(6, 5, bias=False), v=nn.Linear(6, 5))


@pytest.mark.parametrize("backend", ["native", "tenseal"])
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_each_row_is_precise_whatever_its_size_and_the_traffic_is_the_same(backend, bias):
    net, x = nn.Sequential(nn.Linear(20, 12, bias)), torch.randn(7, 20)
    model = hybrid(net, x, "0", backend=backend)
    model(x)
    usual = model.report().total
    model.reset_report()
    x *= torch.tensor([0, 1e-20, 1e-4, 1, 1e3, 1e8, 1e30])[:, None]
    x[3, 5] = 3000
    assert ((model(x) - net(x)).abs().amax(1) <= 2**-11 * net(x).abs().amax(1)).all()
    # SEAL compresses its ciphertexts, whose random bits vary their size a little.
    sizes = pytest.approx((usual.bytes_up, usual.bytes_down), rel=0.03 * (backend == "tenseal"))
    assert (model.report().total.bytes_up, model.report().total.bytes_down) == sizes


@torch.no_grad()
def test_large_inputs_with_tiny_weights_are_right_or_flagged():
    net, x, sizes = nn.Sequential(nn.Linear(4, 3)), torch.rand(5, 2, 4), torch.tensor([1e6, 1, 1, 1])
    net[0].weight /= sizes
    assert_matches(hybrid(net, x * sizes, "0")(x * sizes), net(x * sizes))
    model = hybrid(net, x, "0")
    x[3, 1] *= sizes
    with pytest.raises(hemm.OutOfRange, match="lost in its noise") as caught:
        model(x)
    assert (caught.value.rows, caught.value.layer) == ([3], "0")


def test_a_given_precision_holds_for_the_calibrated_outputs():
    net, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(200, 64)
    x[:, 0] *= 30
    net[0].weight.data[:, 0] = 0
    for precision in (4, 12):
        assert_matches(hybrid(net, x, "0", precision=precision)(x), net(x), 2**-precision)


def test_a_layer_that_only_looks_linear_is_not_scaled():
    net, x = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Hardtanh(-50, 50))), torch.rand(20, 4)
    with pytest.raises(hemm.OutOfRange):
        hybrid(net, x, "0")(1000 * x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_several_layers_that_are_one_matrix_and_other_dtypes(dtype):
    net = nn.Sequential(nn.Sequential(nn.Linear(5, 9), nn.Dropout(), nn.Linear(9, 2))).eval().to(dtype)
    x = torch.randn(8, 5, dtype=dtype)
    result = hybrid(net, x, "0")(100 * x)
    assert result.dtype == dtype
    assert_matches(result, net(100 * x), 0.02 if dtype == torch.bfloat16 else 2**-10)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 5), r"has shape \(2, 5\)"),
        (torch.full((2, 6), torch.nan), "nan|finite"),
        (torch.ones(0, 6), "empty"),
    ],
)
def test_bad_inputs_are_refused(x, message):
    with pytest.raises(hemm.HemmError, match=f"q: .*({message})"):
        hybrid(three_readers(), torch.randn(2, 6), "?")(x)


def test_layers_that_read_one_tensor_share_a_request_also_from_a_file_and_in_threads():
    net, x = three_readers(), torch.randn(8, 3, 6)
    owner = hybrid(net, x, "?")
    server = from_bytes(to_bytes(owner.server_model))
    assert server["q"] is server["v"]
    assert from_bytes(to_bytes(server.specs)) == owner.server_model.specs
    for model in (owner, hybrid(net, x, "?", server=server), hybrid(net, x, ["k", "v"], server=server)):
        with ThreadPoolExecutor(4) as threads:
            assert_matches(torch.stack(list(threads.map(model, x))), net(x))
        assert model.report().total.round_trips == 8
    assert_matches(hybrid(net, x, "?", client=general_client())(x), net(x))


def test_an_input_that_changes_between_the_layers_is_sent_again():
    def forward(self, x, changes):
        q = self.q(x := x.clone())
        return q * self.k(x.mul_(2) if changes == "in place" else x + 1 if changes else x) + self.v(x)

    net, x = three_readers(forward), torch.randn(4, 6)
    model = hybrid(net, (x, ""), "?")
    for changes, round_trips in (("", 1), ("in place", 2), ("a copy", 3), ("", 1)):
        model.reset_report()
        assert_matches(model(x, changes), net(x, changes))
        assert model.report().total.round_trips == round_trips


def test_a_layer_with_tiny_weights_keeps_its_own_request():
    net, x = three_readers(lambda self, x: (self.q(x), self.k(x), self.v(x))), torch.randn(4, 6)
    net.k.weight.data *= 1e-6
    assert_matches(hybrid(net, x, "?")(x), net(x))


def test_the_model_of_a_layer_takes_what_the_layer_takes():
    net, x = nn.Sequential(nn.Linear(6, 3)), 20 * torch.randn(4, 6)
    model = from_bytes(to_bytes(hybrid(net, x, "0").server_model["0"]))
    client = hemm.Client(model.spec, insecure=True)
    assert_matches(client.decrypt(model(client.encrypt(3 * x))), net(3 * x))


def test_the_link_is_in_the_report():
    model = hybrid(three_readers(), x := torch.randn(2, 6), "?", bandwidth=1000, latency=0.5)
    model(x)
    report = model.report()
    assert report.link_seconds == 0.5 + (report.total.bytes_up + report.total.bytes_down) / 1000
    assert "100 Mbit/s and 20 ms" in str(hybrid(three_readers(), x, "q").report())
    for option in ({"bandwidth": 0}, {"latency": -1}):
        with pytest.raises(hemm.HemmError, match="is not valid"):
            hybrid(three_readers(), x, "q", **option)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_client_generates_without_the_weights_of_the_layers_or_the_head():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.3, eos_token_id=None, **sizes)
    net, prompt, layers = LlamaForCausalLM(config).eval(), torch.randint(3, 50, (2, 5)), ["*_proj", "lm_head"]
    server, blank = hybrid(net, prompt, layers).server_model, copy.deepcopy(net)
    for name in server.specs:
        blank.get_submodule(name).to("meta")
    model = hybrid(blank, prompt, layers, server=server)
    assert not any("proj" in name or "head" in name for name in model.client_model.state_dict())
    for sampled in (False, True):
        results = []
        for generator in (net, model):
            torch.manual_seed(1)
            results.append(generator.generate(prompt, max_new_tokens=5, do_sample=sampled, pad_token_id=0))
        assert results[0].equal(results[1])
    assert model.report().total.round_trips == 2 * 5 * (4 * 2 + 1)

    with pytest.raises(hemm.HemmError, match=r"q_proj\.weight is on the meta device"):
        hybrid(blank, prompt, layers)
    blank.model.norm.weight.data += 1
    with pytest.raises(hemm.HemmError, match="another checkpoint"):
        hybrid(blank, prompt, layers, server=server)
