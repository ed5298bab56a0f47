"""Hugging Face's models, from a tokenizer's output to their own output object. All are tiny and untrained."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

import hemm_torch as hemm
from tests.support import assert_matches, small

ROWS, LENGTH, WORDS, PAD = 24, 4, 12, 1
COMMON = {"vocab_size": WORDS, "initializer_range": 0.3, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2}
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
GROUPED = {**SIZES, "num_key_value_heads": 1}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
CONFIGS = {
    "bert": SIZES,
    "distilbert": {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8},
    "roberta": {**SIZES, "max_position_embeddings": 8},
    "deberta-v2": {**SIZES, **RELATIVE, "max_position_embeddings": 4, "pooler_hidden_size": 8},
    "modernbert": {**SIZES, "layer_types": ["sliding_attention"], "local_attention": 2},
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_inner": 8},
    "llama": GROUPED,
    "qwen2": GROUPED,
    "phi3": GROUPED,
}


def build(family, attention, kind=AutoModelForSequenceClassification):
    torch.manual_seed(0)
    return kind.from_config(
        AutoConfig.for_model(family, **CONFIGS[family], **COMMON), attn_implementation=attention
    ).eval()


def tokens(family, side="right"):
    """What a tokenizer gives for texts of every length."""
    keep = torch.arange(LENGTH) <= torch.arange(ROWS)[:, None].flip(0) % LENGTH
    keep = keep if side == "right" else keep.flip(1)
    ids = torch.randint(2, WORDS, keep.shape, generator=torch.Generator().manual_seed(0)).masked_fill(~keep, PAD)
    types = {"token_type_ids": keep * (torch.arange(LENGTH) // 2)} if family == "bert" else {}
    return transformers.BatchEncoding({"input_ids": ids, **types, "attention_mask": keep.long()})


def rows(inputs, count):
    return {name: x[:count] for name, x in inputs.items()}


def assert_same_output(result, expected, tolerance=0.02):
    assert type(result) is type(expected)
    for name, wanted in expected.items():
        if torch.is_tensor(wanted):
            assert_matches(result[name], wanted, tolerance)


@torch.no_grad()
@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_classifier_runs_encrypted_from_its_token_ids(family, attention):
    if (family, attention) == ("deberta-v2", "sdpa"):
        pytest.skip("DeBERTa has no sdpa attention")
    net, inputs = build(family, attention), tokens(family)
    # The example has no padding, which must not make the mask a constant.
    model, client = small(net, rows(inputs, 1), calibration=inputs, tolerance=0.03)
    request = client.encrypt(**rows(inputs, 4))
    assert all(isinstance(x, hemm.EncryptedTensor) for x in request.values())
    result, expected = client.decrypt(model(**request)), net(**inputs).logits
    assert type(result).__name__.startswith("SequenceClassifierOutput")
    torch.testing.assert_close(result.logits, expected[:4], rtol=0, atol=0.05 * float(expected.abs().max()))


@torch.no_grad()
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_padding_on_the_left_leaves_rows_of_a_causal_mask_empty(attention):
    net, inputs = build("llama", attention, AutoModel), tokens("llama", "left")
    model = hemm.convert(net, rows(inputs, 1), calibration=inputs, security=None)
    assert_same_output(model.emulate(**inputs), net(**inputs))


@torch.no_grad()
def test_a_client_needs_the_spec_alone_and_sends_a_mask_once(tmp_path):
    config = AutoConfig.for_model("bert", **SIZES | {"num_hidden_layers": 2}, **COMMON)
    net, inputs = AutoModel.from_config(config).eval(), tokens("bert")
    model = hemm.convert(net, rows(inputs, 1), calibration=inputs, security=None, lookup="client", tolerance=0.05)
    assert [x.arrangement.features for key, x in model.spec.inputs.items() if "mask" in key] == [LENGTH, LENGTH, 1]
    hemm.save(model, tmp_path / "model")
    hemm.save(model.spec, tmp_path / "spec")
    client = hemm.Client(hemm.load(tmp_path / "spec"), insecure=True)
    result = client.decrypt(hemm.load(tmp_path / "model")(**client.encrypt(**rows(inputs, 3))))
    assert_matches(result["last_hidden_state"], net(**rows(inputs, 3)).last_hidden_state, 0.1)


@torch.no_grad()
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_vision_transformer(attention):
    config = AutoConfig.for_model("vit", **SIZES, image_size=4, patch_size=2, initializer_range=0.3)
    net = transformers.AutoModelForImageClassification.from_config(config, attn_implementation=attention).eval()
    pixels = torch.randn(ROWS, 3, 4, 4)
    model, client = small(net, {"pixel_values": pixels[:1]}, calibration={"pixel_values": pixels})
    assert_same_output(client.decrypt(model(**client.encrypt(pixel_values=pixels[:4]))), net(pixels[:4]), 0.05)


@torch.no_grad()
def test_a_sentence_transformer_with_its_pooling(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    words = Tokenizer(models.WordLevel({letter: n for n, letter in enumerate("abcdefghijkl")}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="b").save_pretrained(tmp_path)
    build("bert", "sdpa", AutoModel).save_pretrained(tmp_path)
    net, inputs = library.SentenceTransformer(str(tmp_path), device="cpu").eval(), tokens("bert")
    model, client = small(net, rows(inputs, 1), calibration=inputs)
    result = client.decrypt(model(**client.encrypt(**rows(inputs, 4))))
    assert_matches(result["sentence_embedding"], net(rows(inputs, 4))["sentence_embedding"], 0.03)
