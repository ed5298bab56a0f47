"""The transformer examples, on small local models in place of the pretrained ones."""

import re

import mlflow
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BertConfig,
    BertForTokenClassification,
    BertModel,
    DistilBertConfig,
    DistilBertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

import hemm_torch as hemm
from examples.llm_layers import blocks, encoder, generation, names, sentiment
from examples.llm_layers.command import run_command
from examples.llm_layers.sentences import SENTENCES
from models import load
from models.digits import agreement, bundled_digits
from models.range_penalty import RangePenalty

WORDS = ["<pad>", "<unknown>", *sorted({word for sentence in SENTENCES for word in sentence.split()})]


@pytest.fixture
def logged(monkeypatch, mlflow_store):
    """What the examples add to their runs."""
    runs = []
    for example in (blocks, encoder, generation):
        monkeypatch.setattr(example, "log_results", lambda *_, **run: runs.append(run))
    return runs


def saved(net, folder):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<pad>").save_pretrained(folder)
    net.save_pretrained(folder)
    return ["--model", str(folder), "--output", str(folder)]


def test_generation_gives_pytorchs_tokens(tmp_path, capsys, logged):
    config = GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=len(WORDS), bos_token_id=0, eos_token_id=0)
    run_command(["gpt2", "--tokens", "3", *saved(GPT2LMHeadModel(config), tmp_path)])
    assert "3 of 3 tokens" in capsys.readouterr().out
    (run,) = logged
    assert run["metrics"]["round_trips"] == 12
    assert run["parameters"]["security"] >= 128
    assert "sleep" not in str(run)


def test_a_chat_between_two_processes_gives_pytorchs_answers(tmp_path, capsys, mlflow_store):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    net = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), initializer_range=0.5, eos_token_id=None, **sizes))
    options, messages = saved(net, tmp_path), [" ".join(WORDS[5:8]), WORDS[9]]
    (tmp_path / "chat_template.jinja").write_text("{% for x in messages %}{{ x.content }} {% endfor %}")
    run_command(["chat", *messages, "--tokens", "3", "--head", *options])
    tokens = net.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, do_sample=False)[0].tolist()
    tokens = net.generate(torch.tensor([[*tokens, 9]]), max_new_tokens=3, do_sample=False)[0].tolist()
    rows = re.findall(r"^(['\"].*['\"]) +\S+ +(\d+) +\S+$", capsys.readouterr().out, re.MULTILINE)
    assert rows == [(repr(WORDS[token]), "5") for token in tokens[3:6] + tokens[7:]]
    (client,) = tmp_path.glob("*/client/weights.safetensors")
    assert not any("proj" in name or "head" in name for name in load_file(client))


@pytest.fixture
def small_rings(monkeypatch):
    convert, client = hemm.convert, hemm.Client
    monkeypatch.setattr(hemm, "convert", lambda *args, **options: convert(*args, **options, security=None))
    monkeypatch.setattr(hemm, "Client", lambda spec: client(spec, insecure=True))


@pytest.mark.usefixtures("small_rings")
def test_a_whole_distilbert_matches_pytorch(tmp_path, capsys, logged, monkeypatch):
    monkeypatch.setattr(sentiment.Sentiment, "length", 4)
    config = DistilBertConfig(vocab_size=len(WORDS), dim=8, n_layers=2, n_heads=1, hidden_dim=8, initializer_range=0.3)
    options = [*saved(DistilBertForSequenceClassification(config), tmp_path), "--converted", str(tmp_path / "model")]
    with pytest.raises(hemm.HemmError, match="more than 4 tokens"):
        run_command(["distilbert", "The soup arrived far too cold.", *options])
    run_command(["distilbert", "Thank you.", "The soup arrived cold.", *options])
    printed = capsys.readouterr().out
    assert "label on 2 of 2" in printed
    assert max(map(float, re.findall(r"error of a logit: (\S+)", printed))) < 0.1
    assert any(step.bootstraps for step in hemm.load(tmp_path / "model").plan.steps)
    assert "soup" not in str(logged)


def tagger(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    tags = dict(enumerate(["O", "B-LOC", "I-LOC", "I-PER"]))
    config = BertConfig(vocab_size=len(WORDS), id2label=tags, initializer_range=0.3, **sizes)
    return saved(BertForTokenClassification(config), folder)


@pytest.mark.usefixtures("small_rings")
def test_a_whole_bert_tags_as_pytorch_does_and_logs_its_time_by_kind(tmp_path, capsys, logged, monkeypatch):
    monkeypatch.setattr(names.Names, "length", 4)
    run_command(["ner", "The soup arrived", *tagger(tmp_path)])
    printed = capsys.readouterr().out
    assert "label on 3 of 3" in printed
    assert float(re.search(r"error of a logit: (\S+)", printed)[1]) < 0.05
    (run,) = mlflow.search_runs(experiment_names=["llm_layers"], filter_string="run_name = 'ner'", output_format="list")
    kinds = {name.rpartition("/")[2] for name in run.data.metrics if "seconds_by_kind" in name}
    assert kinds >= {"linear", "matmul", "polynomial"}
    assert "soup" not in str(logged) + str(run.data)


def test_tags_are_joined_into_names(tmp_path):
    tagger(tmp_path)
    logits = torch.eye(4)[torch.tensor([[1, 2, 1, 3, 0, 2]])]
    verdict = names.Names(str(tmp_path)).verdict("New York Paris Curie and Rome", logits)
    assert verdict == "New York (LOC), Paris (LOC), Curie (PER), Rome (LOC)"


@pytest.mark.usefixtures("small_rings")
def test_bert_blocks_match_pytorch(tmp_path, capsys, logged):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    arguments = ["bert", *saved(BertModel(BertConfig(vocab_size=len(WORDS), **sizes)), tmp_path)]
    with pytest.raises(hemm.HemmError, match="no BERT layer 1"):
        run_command(arguments)
    run_command([*arguments, "--layer", "0"])
    errors = re.findall(r"or ([\d.]+)% of the largest", capsys.readouterr().out)
    assert [run["parameters"]["block"] for run in logged] == ["attention", "feed-forward", "whole"]
    assert max(map(float, errors)) < 2


@pytest.fixture(scope="module")
def digits():
    return bundled_digits()


@torch.no_grad()
def test_the_vision_transformer_is_accurate_and_shallow(digits):
    net, images = load("vit"), digits.images[:100]
    assert agreement(net(digits.images).argmax(1), digits.labels) >= 0.95
    model = hemm.convert(net, images[:1], calibration=digits.images[-200:], security=None)
    assert model.plan.parameters.depth <= 36
    assert agreement(model.emulate(images).argmax(1), net(images).argmax(1)) >= 0.99


def test_the_penalty_grows_with_the_ranges(digits):
    net, images = load("vit"), digits.images[:32]
    penalty = RangePenalty(net)
    net(images)
    assert penalty.collect() < 0.01
    net(3 * images)
    assert penalty.collect() > 0.1
