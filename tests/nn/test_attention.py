"""Attention, however it is written, against PyTorch's own result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hemm_torch as hemm
from hemm_torch.nn import EncAttentionMatMul, EncMultiheadAttention
from tests.support import assert_converts, assert_matches, general_client, small

TOLERANCE = 0.02
LENGTH, WIDTH = 4, 4
FUTURE = torch.ones(LENGTH, LENGTH).triu(1).bool()


def padding(batch):
    """True after each sequence's end."""
    return torch.arange(LENGTH) > torch.arange(batch)[:, None] % LENGTH


def additive(hidden, value=-torch.inf):
    return torch.zeros(hidden.shape).masked_fill(hidden, value)


def check(net, inputs, *, plain=(), encrypted=True):
    """Converts on all of `inputs`, a dict, and runs them encrypted or else through the plan's polynomials."""
    example = {name: hemm.plain(x) if name in plain else x for name, x in inputs.items()}
    model = hemm.convert(net, example, security=None)
    if encrypted:
        client = hemm.Client(model.spec, insecure=True)
        actual = client.decrypt(model(**client.encrypt(**inputs)))
    else:
        actual = model.emulate(**inputs)
    expected = net(**inputs)
    if isinstance(expected, tuple) and expected[1] is None:
        assert actual[1] is None
        actual, expected = actual[0], expected[0]
    assert_matches(actual, expected, TOLERANCE)
    return model


def multihead(**options):
    layer = nn.MultiheadAttention(WIDTH, 2, **options).eval()
    for bias in (x for name, x in layer.named_parameters() if "bias" in name):
        nn.init.normal_(bias, std=0.3)
    return layer


@pytest.mark.parametrize(("batch", "heads", "length", "size"), [(1, 1, 1, 1), (2, 3, 5, 2), (1, 2, 4, 8)])
def test_both_products(batch, heads, length, size):
    layer, (q, k, v) = EncAttentionMatMul(), torch.randn(3, batch, heads, length, size)
    assert_converts(lambda q, k, v: layer(layer(q, k.mT), v), q, k, v)
    client = general_client()
    assert_matches(client.decrypt(layer(client.encrypt(q), client.encrypt(k).mT)), q @ k.mT)


def test_an_unknown_algorithm_is_refused():
    with pytest.raises(hemm.HemmError, match="fastest"):
        EncAttentionMatMul("fastest")


LAYERS = [
    {},
    {"batch_first": True},
    {"kdim": 3, "vdim": 5, "bias": False},
    {"add_bias_kv": True, "add_zero_attn": True},
]
CALLS = [
    lambda batch: {},
    lambda batch: {"need_weights": False, "attn_mask": FUTURE, "is_causal": True},
    lambda batch: {"average_attn_weights": False, "attn_mask": FUTURE, "key_padding_mask": padding(batch)},
    lambda batch: {
        "attn_mask": torch.randn(2 * batch, LENGTH, LENGTH),
        "key_padding_mask": additive(padding(batch)),
    },
]


def multihead_inputs(layer, batch):
    leading = (batch, LENGTH) if layer.batch_first else (LENGTH, batch)
    sizes = {"query": WIDTH, "key": layer.kdim, "value": layer.vdim}
    return {name: torch.randn(*leading, size) for name, size in sizes.items()}


@pytest.mark.parametrize("options", LAYERS, ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_in_the_clear_the_layer_is_pytorchs(options, call):
    layer = multihead(**options)
    twin, inputs = EncMultiheadAttention.from_module(layer), multihead_inputs(layer, 3) | call(3)
    assert twin.state_dict().keys() == layer.state_dict().keys()
    torch.testing.assert_close(twin(**inputs), layer(**inputs))


def test_the_layer_takes_one_sequence_without_a_batch():
    layer, x = multihead(batch_first=True), torch.randn(LENGTH, WIDTH)
    masks = {"attn_mask": FUTURE.expand(2, -1, -1), "key_padding_mask": padding(3)[2]}
    torch.testing.assert_close(EncMultiheadAttention.from_module(layer)(x, x, x, **masks), layer(x, x, x, **masks))


@pytest.mark.parametrize(
    ("options", "call", "plain"),
    [
        (LAYERS[0], CALLS[0], []),
        (LAYERS[1], CALLS[1], ["attn_mask"]),
        (LAYERS[2] | {"batch_first": True}, CALLS[2], ["attn_mask", "key_padding_mask"]),
        (LAYERS[3] | {"batch_first": True}, CALLS[2], ["attn_mask"]),
        (LAYERS[1], CALLS[3], ["attn_mask", "key_padding_mask"]),
    ],
)
@pytest.mark.filterwarnings("ignore:The polynomials")
def test_multihead_attention_converts(options, call, plain):
    layer = multihead(**options)
    model = check(layer, multihead_inputs(layer, 12) | call(12), plain=plain)
    assert isinstance(model.network, EncMultiheadAttention)
    assert {"scores", "softmax", "context"} <= {step.name for step in model.plan.steps}


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_captured_layer_converts_and_takes_any_batch(batch_first):
    layer = multihead(batch_first=batch_first)
    x = multihead_inputs(layer, 12)["query"]

    def attend(x):
        return layer(x, x, x, attn_mask=FUTURE)[0]

    model, few = check(attend, {"x": x}, encrypted=False), x.narrow(int(not batch_first), 0, 2)
    assert_matches(model.emulate(x=few), attend(few), TOLERANCE)


def test_with_a_range_the_layer_runs_under_general_keys():
    layer, x = multihead(batch_first=True), torch.randn(1, LENGTH, WIDTH)
    twin, client = EncMultiheadAttention(WIDTH, 2, batch_first=True, input_range=(-3, 3)), general_client(depth=30)
    twin.load_state_dict(layer.state_dict())
    encrypted = client.encrypt(x)
    assert_matches(
        client.decrypt(twin(*[encrypted] * 3, attn_mask=FUTURE)), layer(x, x, x, attn_mask=FUTURE), TOLERANCE
    )
    with pytest.raises(hemm.HemmError, match="encrypted mask only inside"):
        twin(*[encrypted] * 3, attn_mask=client.encrypt(FUTURE))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"is_causal": True}, "Give that mask too"),
        ({"attn_mask": FUTURE[:1]}, r"attn_mask has shape \(1, 4\)"),
        ({"attn_mask": FUTURE.long()}, "boolean or floating-point"),
        ({"key_padding_mask": padding(1)}, r"Give it \(2, 4\)"),
        ({"value": torch.ones(LENGTH, WIDTH)}, "rank"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    layer = EncMultiheadAttention(WIDTH, 2)
    with pytest.raises(hemm.HemmError, match=message):
        layer(**multihead_inputs(layer, 2) | arguments)


def test_dropout_in_training_mode_is_refused():
    with pytest.raises(hemm.HemmError, match=r"eval\(\)"):
        small(nn.MultiheadAttention(WIDTH, 2, dropout=0.1), tuple(torch.randn(3, LENGTH, 2, WIDTH)))


NO_SCORE = FUTURE | (torch.arange(LENGTH) == 1)[:, None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": ~NO_SCORE},
        {"attn_mask": additive(NO_SCORE) + torch.arange(LENGTH) / 2},
        {"attn_mask": additive(NO_SCORE, torch.finfo().min)},
    ],
    ids=["plain", "causal", "boolean", "bias and -inf", "lowest float"],
)
def test_scaled_dot_product_attention(options):
    inputs = dict(zip("qkv", torch.randn(3, 12, 2, LENGTH, 2), strict=True))
    check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options), inputs, encrypted=not options)


def test_grouped_keys_with_other_lengths_and_sizes():
    inputs = {"q": torch.randn(12, 4, 2, 2), "k": torch.randn(12, 2, 3, 2), "v": torch.randn(12, 2, 3, 5)}
    check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), inputs)


@pytest.mark.parametrize(
    ("mask", "plain"),
    [(~padding(12), ["mask"]), (~padding(12), []), (additive(padding(12)), ["mask"]), (torch.rand(12, LENGTH), [])],
    ids=["plain", "encrypted", "plain -inf", "encrypted bias"],
)
def test_a_mask_may_change_with_each_call(mask, plain):
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x.flip(-1), x, mask[:, None, None])

    x = torch.randn(12, 2, LENGTH, 2)
    model = check(attend, {"x": x, "mask": mask}, plain=plain)
    assert_matches(model.emulate(x=x[:3], mask=mask[5:8]), attend(x[:3], mask[5:8]), TOLERANCE)


def with_matmul(q, k, v):
    return (q @ k.transpose(-2, -1) / math.sqrt(2)).masked_fill(FUTURE, -torch.inf).softmax(-1) @ v


def with_einsum(q, k, v):
    scores = torch.where(~FUTURE, torch.einsum("bhqd,bhkd->bhqk", q, k), -1e9)
    return torch.einsum("bhqk,bhkd->bqhd", F.softmax(scores * 0.7, dim=-1), v)


def with_baddbmm(q, k, v):
    scores = torch.baddbmm(additive(FUTURE), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.7)
    return torch.bmm(torch.softmax(scores, 2), v.flatten(0, 1)).view(v.shape)


@pytest.mark.parametrize("attend", [with_matmul, with_einsum, with_baddbmm])
def test_attention_written_by_hand(attend):
    inputs = dict(zip("qkv", torch.randn(3, 12, 2, LENGTH, 2), strict=True))
    model = check(attend, inputs, encrypted=False)
    assert len(model.emulate(**{name: x[:5] for name, x in inputs.items()})) == 5


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", **options).eval()


@torch.no_grad()
@pytest.mark.parametrize("norm_first", [True, False])
def test_an_encoder_layer_converts(norm_first):
    layer, x = encoder_layer(norm_first=norm_first, batch_first=True), torch.randn(12, LENGTH, 8)
    model = check(layer, {"src": x})
    assert_matches(model.network(x), layer(x), TOLERANCE)
    assert not model.network(x).allclose(layer(x), atol=1e-6), "the fused kernel has bypassed the polynomials"


def test_an_encoder_takes_an_encrypted_padding_mask():
    net = nn.TransformerEncoder(encoder_layer(batch_first=True), 1).eval()
    check(net, {"src": torch.randn(12, LENGTH, 8), "src_key_padding_mask": padding(12)}, encrypted=False)


def test_a_captured_encoder_layer_takes_plain_masks():
    layer = encoder_layer(batch_first=True)
    inputs = {"x": torch.randn(12, LENGTH, 8), "ends": padding(12)}
    check(lambda x, ends: layer(x, FUTURE, ends), inputs, plain=["ends"], encrypted=False)
