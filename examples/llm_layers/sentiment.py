"""All of DistilBERT, from an encrypted sentence to its encrypted sentiment."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, DistilBertForSequenceClassification

import hemm_torch as hemm
from examples.llm_layers.encoder import Encoder, Layers, run_texts
from examples.llm_layers.sentences import REVIEWS, SENTENCES

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class FirstToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]


class Sentiment(Encoder):
    name, length = "distilbert", 32

    def __init__(self, checkpoint: str = DISTILBERT) -> None:
        net = AutoModelForSequenceClassification.from_pretrained(checkpoint, attn_implementation="sdpa")
        if not isinstance(net, DistilBertForSequenceClassification):
            raise hemm.HemmError(f"{checkpoint} is not a DistilBERT classifier. Choose another --model.")
        head = nn.Sequential(FirstToken(), net.pre_classifier, nn.ReLU(), net.classifier)
        super().__init__(checkpoint, net, Layers(net.distilbert.transformer.layer, head), SENTENCES + REVIEWS)

    def verdict(self, text: str, logits: Tensor) -> str:
        chance, label = logits.flatten().softmax(0).max(0)
        return f"{self.net.config.id2label[int(label)]} ({chance:.2%})"


def classify_sentences(checkpoint: str, sentences: Sequence[str], converted: Path | None, output: Path) -> None:
    run_texts(Sentiment(checkpoint), sentences, converted, output)
