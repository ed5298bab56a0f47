"""All of DistilBERT, from an encrypted sentence to its encrypted sentiment."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from transformers import AutoModelForSequenceClassification

from examples.llm_layers.encoder import Encoder, run_texts
from examples.llm_layers.sentences import REVIEWS, SENTENCES

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Sentiment(Encoder):
    name, length = "distilbert", 32

    def __init__(self, checkpoint: str = DISTILBERT) -> None:
        net = AutoModelForSequenceClassification.from_pretrained(checkpoint)
        super().__init__(checkpoint, net, SENTENCES + REVIEWS)

    def verdict(self, text: str, logits: Tensor) -> str:
        chance, label = logits.flatten().softmax(0).max(0)
        return f"{self.net.config.id2label[int(label)]} ({chance:.2%})"


def classify_sentences(checkpoint: str, sentences: Sequence[str], converted: Path | None, output: Path) -> None:
    run_texts(Sentiment(checkpoint), sentences, converted, output)
