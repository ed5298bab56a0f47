"""Hugging Face's layers convert as they are. They are built from small configs, so nothing is downloaded."""

import pytest
import torch
from transformers import AutoModel, BertConfig, DistilBertConfig, GPT2Config, LlamaConfig

import hemm_torch as hemm
from tests.support import assert_matches

BATCH, LENGTH, WIDTH = 12, 4, 8
COMMON = {"vocab_size": 8, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
MODELS = {
    "bert": (lambda: BertConfig(**SIZES, **COMMON), "encoder.layer.0"),
    "distilbert": (
        lambda: DistilBertConfig(dim=WIDTH, n_layers=1, n_heads=2, hidden_dim=8, **COMMON),
        "transformer.layer.0",
    ),
    "gpt2": (lambda: GPT2Config(n_embd=WIDTH, n_layer=1, n_head=2, n_inner=8, **COMMON), "h.0"),
    "llama": (lambda: LlamaConfig(**SIZES, num_key_value_heads=1, **COMMON), "layers.0"),
}


def build(family, attention):
    config, name = MODELS[family]
    net = AutoModel.from_config(config(), attn_implementation=attention).eval()
    return net, net.get_submodule(name)


def padding_mask(attention):
    """As the model hands it to its layers."""
    keep = (torch.arange(LENGTH) <= torch.arange(BATCH)[:, None] % LENGTH)[:, None, None].repeat(1, 1, LENGTH, 1)
    return keep if attention == "sdpa" else torch.where(keep, 0, torch.finfo().min)


# This test and the next take each family with both kinds of attention between them.
@torch.no_grad()
@pytest.mark.parametrize(("family", "attention"), list(zip(MODELS, ["eager", "sdpa", "eager", "eager"], strict=True)))
def test_a_layer_converts(family, attention):
    net, layer = build(family, attention)
    x = torch.randn(BATCH, LENGTH, WIDTH)
    mask, positions = padding_mask(attention), {}
    example = {"hidden_states": x, "attention_mask": hemm.plain(mask)}
    if family == "llama":
        positions["position_embeddings"] = cos, sin = net.rotary_emb(x, torch.arange(LENGTH)[None])
        example["position_embeddings"] = (hemm.plain(cos), hemm.plain(sin))
    model = hemm.convert(layer, example, security=None)
    few = {"hidden_states": x[:5], "attention_mask": mask[:5], **positions}
    assert_matches(model.emulate(**few), layer(**few), 0.02)


@torch.no_grad()
@pytest.mark.parametrize(("family", "attention"), list(zip(MODELS, ["sdpa", "eager", "sdpa", "sdpa"], strict=True)))
def test_a_whole_model_runs_encrypted_from_its_embeddings(family, attention):
    net, x = build(family, attention)[0], torch.randn(BATCH, LENGTH, WIDTH)

    def encode(x):
        return net(inputs_embeds=x).last_hidden_state

    model = hemm.convert(encode, x[:1], calibration=x, security=None)
    client = hemm.Client(model.spec, insecure=True)
    assert_matches(client.decrypt(model(client.encrypt(x[:2]))), encode(x[:2]), 0.02)


def test_a_mask_to_add_cannot_be_encrypted():
    example = {"hidden_states": torch.randn(BATCH, LENGTH, WIDTH), "attention_mask": padding_mask("eager")}
    with pytest.raises(hemm.HemmError, match=r"attention_mask.* hemm\.plain"):
        hemm.convert(build("bert", "eager")[1], example)


@torch.no_grad()
@pytest.mark.parametrize(("layers", "rows"), [(1, 64), (2, 8)])
def test_an_untrained_bert_emulates_its_own_calibration_rows(layers, rows):
    """Its norms follow each other closely, so that one can hide a large error of another."""
    sizes = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 16}
    net = AutoModel.from_config(BertConfig(vocab_size=50, **sizes)).eval()
    x = net.embeddings.word_embeddings(torch.randint(50, (rows, LENGTH)))

    def encode(x):
        return net(inputs_embeds=x).last_hidden_state

    model = hemm.convert(encode, x[:1], calibration=x, security=None)
    for _ in range(3):
        assert_matches(model.emulate(x), encode(x), 0.02)
